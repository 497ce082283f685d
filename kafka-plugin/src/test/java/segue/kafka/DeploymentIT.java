package segue.kafka;

import static org.apache.kafka.common.IsolationLevel.READ_UNCOMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static segue.kafka.Checks.assertContains;
import static segue.kafka.Checks.await;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Brokers that are set up in ways of their own. */
@Tag("broker")
final class DeploymentIT {
  @Test
  void aBadSettingStopsTheStartAndIsNamed() throws Exception {
    Map<String, String> plugin = Map.of("store", store("unused"), "memory", "plenty");
    try (Cluster cluster = Cluster.single("refused", plugin).format()) {
      assertContains(cluster.broker(1).failToStart(), "rsm.config.memory: \"plenty\"");
    }
  }

  @Test
  void aKafkaThatCannotWorkStopsTheStartAndIsNamed() throws Exception {
    try (Cluster cluster = new Cluster(new Kafka("3.5.2", "java"), "old", 1, 1)) {
      cluster.tiering(Map.of("store", store("unused"))).format();
      // That version has no default for it.
      cluster.set(
          "remote.log.metadata.manager.class.name=org.apache.kafka.server.log.remote.metadata.storage"
              + ".TopicBasedRemoteLogMetadataManager");
      assertContains(cluster.broker(1).failToStart(), "segue cannot work with Kafka 3.5.2");
    }
  }

  @Test
  void aBrokerTiersWithAReadOnlyNoexecTemporaryFolder() throws Exception {
    Path jar = Files.createDirectory(Host.WORK.resolve("plugin")).resolve("segue-kafka.jar");
    Files.copy(Host.JAR, jar);
    Path temporary = Files.createDirectory(Host.WORK.resolve("sealed"));
    try (Cluster cluster = Cluster.single("confined", Map.of("store", store("confined")))) {
      Node broker = cluster.set("remote.log.storage.manager.class.path=" + jar).format().broker(1);
      String mount = "mount -t tmpfs -o ro,noexec,size=5m none \"$0\" && exec \"$@\"";
      broker.launcher.addAll(
          List.of("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "" + temporary));
      broker.jvmOptions.add("-Djava.io.tmpdir=" + temporary);
      String refusal = broker.failToStart();
      assertContains(refusal, "Read-only file system");
      assertContains(refusal, "native/ beside the jar");

      ManagerIT.unpackBeside(jar);
      broker.start();
      Topic topic = new Topic(cluster, "orders", Topic.TIERED);
      topic.write(500);
      topic.awaitTiered();
      topic.checkRead(READ_UNCOMMITTED);
    }
  }

  @Test
  void inReadOnlyModeRetentionDeletionAndNewSegmentsLeaveTheBucketAsItWas() throws Exception {
    String store = store("read-only");
    try (Cluster cluster = Cluster.single("read-only", Map.of("store", store)).start()) {
      Node broker = cluster.broker(1);
      Topic expired = new Topic(cluster, "expired", Topic.TIERED);
      Topic deleted = new Topic(cluster, "deleted", Topic.TIERED);
      Topic growing = new Topic(cluster, "growing", Topic.TIERED);
      for (Topic topic : List.of(expired, deleted, growing)) {
        topic.write(500);
        topic.awaitTiered();
      }
      broker.stop();
      Map<Path, String> before = Host.contents(Path.of(store));

      cluster.tiering(Map.of("store", store, "read.only", "true")).start();
      deleted.checkRead(READ_UNCOMMITTED);
      expired.set("retention.ms", "1");
      deleted.delete();
      growing.write(500);
      awaitRefusal(broker, "expired", "deleteLogSegmentData");
      awaitRefusal(broker, "deleted", "deleteLogSegmentData");
      awaitRefusal(broker, "growing", "copyLogSegmentData");
      growing.checkRead(READ_UNCOMMITTED);
      broker.stop();
      assertEquals(before, Host.contents(Path.of(store)));
    }
  }

  /** Kafka logs a line that names the partition, and under it the exception with its frames. */
  private static void awaitRefusal(Node broker, String topic, String call) throws Exception {
    Pattern refusal = Pattern.compile(topic + "-0.*\\R.*read-only, so.*(\\R.*){1,3}" + call);
    await("a refusal for " + topic, () -> refusal.matcher(broker.log()).find());
  }

  private static String store(String name) {
    return Host.WORK.resolve(name + "-store").toString();
  }
}
