import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** A broker with the jar on its plugin class path, run by broker.sh. */
final class Broker {
  private static final String SCRIPT = "kafka-plugin/broker.sh";

  /** Every wait between a segment's roll and its local deletion is cut short. */
  private static final String SETTINGS =
      """
      remote.log.storage.system.enable=true
      remote.log.storage.manager.class.name=segue.kafka.SegueRemoteStorageManager
      remote.log.metadata.manager.listener.name=PLAINTEXT
      socket.send.buffer.bytes=-1
      remote.log.manager.task.interval.ms=200
      log.initial.task.delay.ms=100
      log.retention.check.interval.ms=200
      log.segment.delete.delay.ms=100
      replica.high.watermark.checkpoint.interval.ms=500
      """;

  private final Path folder;

  Broker(String name) {
    this.folder = Host.WORK.resolve(name);
  }

  /** The plugin's settings are given without their prefix. */
  Host.Outcome start(Map<String, String> plugin, String... jvmOptions) throws Exception {
    List<String> lines = new ArrayList<>(SETTINGS.lines().toList());
    lines.add("remote.log.storage.manager.class.path=" + Host.JAR);
    plugin.forEach((name, value) -> lines.add("rsm.config." + name + "=" + value));
    Path settings = Files.write(Host.WORK.resolve("plugin.properties"), lines);
    List<String> command =
        new ArrayList<>(List.of(SCRIPT, "start", folder.toString(), settings.toString()));
    command.addAll(List.of(jvmOptions));
    return Host.run(Map.of(), command);
  }

  void stop() throws Exception {
    Host.run(SCRIPT, "stop", folder.toString()).orFail();
  }

  boolean isRunning() {
    return Files.exists(folder.resolve("pid"));
  }

  /** Makes the next start fetch every remote index from the plugin again. */
  void emptyIndexCache() throws Exception {
    for (Path file : Host.files(data().resolve("remote-log-index-cache"), "")) {
      Files.delete(file);
    }
  }

  Path data() {
    return folder.resolve("data");
  }

  /** The log of every run so far, in a charset that cannot fail on a half-written line. */
  String log() throws IOException {
    return Files.readString(folder.resolve("broker.log"), ISO_8859_1);
  }

  long residentBytes() throws Exception {
    String pid = Files.readString(folder.resolve("pid")).strip();
    return Long.parseLong(Host.run("ps", "-o", "rss=", "-p", pid).orFail().strip()) * 1024;
  }

  Map<String, Object> clientConfig() throws IOException {
    Map<String, Object> config = new HashMap<>();
    config.put("bootstrap.servers", Files.readString(folder.resolve("bootstrap")).strip());
    return config;
  }
}
