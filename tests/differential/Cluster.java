import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Two brokers, each with a `segue upload --follow` beside it, and the one store that both fill. */
final class Cluster {
  static final List<Integer> BROKERS = List.of(1, 2);

  private static final String SCRIPT = "kafka-plugin/broker.sh";

  /** Every wait for the cleaner, for retention and for a checkpoint is cut short. */
  private static final String SETTINGS =
      """
      log.cleaner.backoff.ms=300
      log.initial.task.delay.ms=100
      log.retention.check.interval.ms=700
      log.segment.delete.delay.ms=100
      replica.high.watermark.checkpoint.interval.ms=500
      log.flush.start.offset.checkpoint.interval.ms=500
      broker.session.timeout.ms=3000
      auto.leader.rebalance.enable=false
      """;

  record Outcome(int status, String out, String err) {}

  private final Path work;
  private final Map<Integer, Process> uploaders = new HashMap<>();

  Cluster(Path work) throws Exception {
    this.work = work;
    Thread reaper =
        new Thread(
            () -> ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly));
    Runtime.getRuntime().addShutdownHook(reaper);
    start(1, SETTINGS);
    String controller = Files.readString(folder(1).resolve("ports")).strip().split(" ")[1];
    int port;
    try (var probe = new java.net.ServerSocket(0, 1, java.net.InetAddress.getLoopbackAddress())) {
      port = probe.getLocalPort();
    }
    Files.writeString(Files.createDirectories(folder(2)).resolve("ports"), port + " 0\n");
    String follower =
        """
        process.roles=broker
        node.id=2
        listeners=PLAINTEXT://127.0.0.1:%d
        advertised.listeners=PLAINTEXT://127.0.0.1:%d
        controller.quorum.voters=1@127.0.0.1:%s
        """;
    start(2, SETTINGS + follower.formatted(port, port, controller));
    for (int broker : BROKERS) {
      startUploader(broker);
    }
  }

  private Path folder(int broker) {
    return work.resolve("broker" + broker);
  }

  private void start(int broker, String settings) throws Exception {
    Path file = Files.writeString(work.resolve("settings.properties"), settings);
    script("start", broker, file.toString(), "-XX:TieredStopAtLevel=1");
  }

  private void script(String verb, int broker, String... more) throws Exception {
    List<String> command = new ArrayList<>(List.of(SCRIPT, verb, folder(broker).toString()));
    command.addAll(List.of(more));
    Outcome outcome = run(command);
    if (outcome.status() != 0) {
      throw new AssertionError(command + " failed:\n" + outcome.err());
    }
  }

  void crash(int broker) throws Exception {
    script("kill", broker);
    script("start", broker);
  }

  boolean isUploading(int broker) {
    Process uploader = uploaders.get(broker);
    if (uploader != null && !uploader.isAlive()) {
      throw new AssertionError("an uploader ended by itself, with status " + uploader.exitValue());
    }
    return uploader != null;
  }

  void startUploader(int broker) throws IOException {
    String logs = folder(broker).resolve("data").toString();
    ProcessBuilder builder = new ProcessBuilder(segue(), "upload", "--follow", logs, store());
    builder.redirectErrorStream(true).redirectOutput(Redirect.appendTo(said().toFile()));
    uploaders.put(broker, builder.start());
  }

  void killUploader(int broker) throws InterruptedException {
    uploaders.remove(broker).destroyForcibly().waitFor();
  }

  /** All that the uploaders have written. */
  Path said() {
    return work.resolve("uploaders.log");
  }

  /** Runs a subcommand on the store. */
  Outcome segue(String subcommand, String... arguments) throws Exception {
    List<String> command = new ArrayList<>(List.of(segue(), subcommand, store()));
    command.addAll(List.of(arguments));
    return run(command);
  }

  private String segue() {
    return work.resolve("segue").toString();
  }

  private String store() {
    return work.resolve("store").toString();
  }

  private Outcome run(List<String> command) throws Exception {
    Path out = work.resolve("command.out");
    Path err = work.resolve("command.err");
    ProcessBuilder builder = new ProcessBuilder(command);
    int status = builder.redirectOutput(out.toFile()).redirectError(err.toFile()).start().waitFor();
    return new Outcome(status, Files.readString(out), Files.readString(err));
  }

  Map<String, Object> clientConfig() throws IOException {
    List<String> servers = new ArrayList<>();
    for (int broker : BROKERS) {
      servers.add(Files.readString(folder(broker).resolve("bootstrap")).strip());
    }
    return new HashMap<>(Map.of("bootstrap.servers", String.join(",", servers)));
  }
}
