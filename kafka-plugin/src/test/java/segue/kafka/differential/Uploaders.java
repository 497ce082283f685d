package segue.kafka.differential;

import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import segue.kafka.Cluster;
import segue.kafka.Host;

/** Two brokers, each with a `segue upload --follow` beside it, and the one store that both fill. */
final class Uploaders implements AutoCloseable {
  static final List<Integer> BROKERS = List.of(1, 2);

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
      offsets.topic.replication.factor=1
      transaction.state.log.replication.factor=1
      """;

  private final Cluster cluster = new Cluster("differential", BROKERS.size(), 1);
  private final Map<Integer, Process> uploaders = new HashMap<>();

  Uploaders() throws Exception {
    cluster.set(SETTINGS).start();
    for (int broker : BROKERS) {
      startUploader(broker);
    }
  }

  void crash(int broker) throws Exception {
    cluster.broker(broker).kill();
    cluster.broker(broker).start();
  }

  boolean isUploading(int broker) {
    Process uploader = uploaders.get(broker);
    if (uploader != null && !uploader.isAlive()) {
      throw new AssertionError("an uploader ended by itself, with status " + uploader.exitValue());
    }
    return uploader != null;
  }

  void startUploader(int broker) throws IOException {
    String logs = cluster.broker(broker).data().toString();
    ProcessBuilder builder =
        new ProcessBuilder(Host.SEGUE.toString(), "upload", "--follow", logs, store());
    builder.redirectErrorStream(true).redirectOutput(Redirect.appendTo(said().toFile()));
    uploaders.put(broker, builder.start());
  }

  void killUploader(int broker) throws InterruptedException {
    uploaders.remove(broker).destroyForcibly().waitFor();
  }

  /** All that the uploaders have written. */
  Path said() {
    return Host.WORK.resolve("uploaders.log");
  }

  /** Runs a subcommand on the store. */
  Host.Outcome segue(String subcommand, String... arguments) throws Exception {
    List<String> command = new ArrayList<>(List.of(subcommand, store()));
    command.addAll(List.of(arguments));
    return Host.segue(command.toArray());
  }

  private String store() {
    return Host.WORK.resolve("store").toString();
  }

  Map<String, Object> clientConfig() {
    return cluster.clientConfig();
  }

  @Override
  public void close() {
    uploaders.values().forEach(Process::destroyForcibly);
    cluster.close();
  }
}
