package segue.kafka;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static segue.kafka.Checks.await;

import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;

/** One Kafka process on loopback. A change of its settings counts from its next start. */
public final class Node {
  private static final String READY = "Kafka Server started";

  final int id;
  final boolean isBroker;
  final boolean isController;
  final int port = Host.freePort();
  final int controllerPort = Host.freePort();
  final Map<String, String> settings = new LinkedHashMap<>();
  final List<String> jvmOptions = new ArrayList<>();

  /** A command that is given Java's command line to run. */
  final List<String> launcher = new ArrayList<>();

  private final Kafka kafka;
  private final Path folder;
  private Process process;
  private int loggedBefore;

  Node(Kafka kafka, Path folder, int id, boolean isBroker, boolean isController)
      throws IOException {
    this.kafka = kafka;
    this.folder = Files.createDirectories(folder);
    this.id = id;
    this.isBroker = isBroker;
    this.isController = isController;
    Files.createFile(folder.resolve("kafka.log"));
  }

  void format(String clusterId, List<String> flags) throws Exception {
    List<String> command = new ArrayList<>(List.of("kafka.tools.StorageTool", "format"));
    command.addAll(List.of("--cluster-id", clusterId, "--config", writeSettings()));
    command.addAll(flags);
    kafka.tool(command.toArray(new String[0]));
  }

  public void start() throws Exception {
    launch();
    awaitReady();
  }

  void launch() throws Exception {
    assertFalse(isRunning(), "node " + id + " is running");
    loggedBefore = log().length();
    List<String> command = new ArrayList<>(launcher);
    command.addAll(kafka.command(jvmOptions, "kafka.Kafka", writeSettings()));
    Redirect log = Redirect.appendTo(folder.resolve("kafka.log").toFile());
    process = new ProcessBuilder(command).redirectErrorStream(true).redirectOutput(log).start();
  }

  void awaitReady() throws Exception {
    await("the start of " + folder, () -> !isRunning() || log().indexOf(READY, loggedBefore) >= 0);
    assertTrue(isRunning(), folder + " exited while starting:\n" + Checks.tail(log()));
  }

  /** Requires that it does not start, and returns what it logged. */
  String failToStart() throws Exception {
    launch();
    await("the exit of " + folder, () -> !isRunning() || log().indexOf(READY, loggedBefore) >= 0);
    assertFalse(isRunning(), "it started");
    return log().substring(loggedBefore);
  }

  public void stop() throws Exception {
    process.destroy();
    assertTrue(process.waitFor(Checks.TIMEOUT.toSeconds(), TimeUnit.SECONDS), "it did not stop");
  }

  public void kill() {
    if (process != null) {
      process.destroyForcibly().onExit().join();
    }
  }

  void beginKill() {
    process.destroyForcibly();
  }

  boolean isRunning() {
    return process != null && process.isAlive();
  }

  /** Makes the next start fetch every remote index from the plugin again. */
  void emptyIndexCache() throws Exception {
    for (Path file : Host.files(data().resolve("remote-log-index-cache"), "")) {
      Files.delete(file);
    }
  }

  public Path data() {
    return folder.resolve("data");
  }

  /** The log of every run so far, in a charset that cannot fail on a half-written line. */
  String log() throws IOException {
    return Files.readString(folder.resolve("kafka.log"), ISO_8859_1);
  }

  long pid() {
    return process.pid();
  }

  long residentBytes() throws Exception {
    return Long.parseLong(Host.run("ps", "-o", "rss=", "-p", "" + pid()).orFail().strip()) * 1024;
  }

  String writeSettings() throws IOException {
    List<String> lines = new ArrayList<>();
    settings.forEach((name, value) -> lines.add(name + "=" + value));
    return Files.write(folder.resolve("server.properties"), lines).toString();
  }
}
