package segue.kafka;

import static org.apache.kafka.common.IsolationLevel.READ_UNCOMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static segue.kafka.Checks.assertContains;
import static segue.kafka.Checks.await;

import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.common.config.ConfigResource;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** What real brokers may do to a bucket, and what they keep in it. */
@Tag("safety")
final class OwnersIT {
  private static final String MANIFEST = ".rsm-manifest";

  /** Those of the topic that is deleted in an outage. */
  private static final int SEGMENTS =
      Integer.parseInt(System.getenv().getOrDefault("SEGUE_SEGMENTS", "40"));

  @Test
  void neitherADrillNorAReplacedClusterChangesTheBucket() throws Exception {
    Path store = Host.WORK.resolve("owners-store");
    Map<String, String> plugin = Map.of("store", store.toString());
    try (Cluster old = Cluster.single("owners", plugin).start();
        Cluster drill = Cluster.single("owners-drill", plugin).format();
        Cluster restored = Cluster.single("owners-restored", plugin).format()) {
      Topic topic = new Topic(old, "orders", Topic.TIERED);
      topic.write(600);
      topic.awaitTiered();
      Path folder = topic.objects(store, MANIFEST).get(0).getParent();
      Map<Path, String> before = Host.contents(folder);

      restore(store, drill, "--read-only").orFail();
      Topic copy = new Topic(drill.start(), topic.partition);
      // Kafka tells the plugin of a deletion only once it has loaded the segments' metadata.
      try (Consumer<byte[], byte[]> consumer = copy.consumer(READ_UNCOMMITTED, 0)) {
        await("a tiered record", () -> !consumer.poll(Duration.ofMillis(100)).isEmpty());
      }
      copy.delete();
      await("a refusal", () -> drill.broker(1).log().contains("comes from a read-only restore"));
      drill.broker(1).kill();
      assertContains(restore(store, restored, "--quiet").err(), "is still writing");
      assertEquals(before, Host.contents(folder));

      old.broker(1).kill();
      restore(store, restored, "--take-over").orFail();
      old.start();
      topic.write(300);
      await("a refusal", () -> old.broker(1).log().contains("it belongs to the cluster"));
      topic.checkRead(READ_UNCOMMITTED);
      topic.set("retention.bytes", "1");
      await("a refused delete", () -> old.broker(1).log().contains("deleteLogSegmentData"));
      assertEquals(before, Host.contents(folder));
      Host.segue("verify", store).orFail();

      Host.segue("owner", store, "--set", old.id).orFail();
      assertContains(Host.segue("status", store).orFail(), old.id);
      await(
          "the old cluster's writes",
          () -> topic.objects(store, MANIFEST).stream().noneMatch(before::containsKey));
    }
  }

  @Test
  void anEncryptedTopicTakesClearTextOnlyOnceTheSettingSaysFalse() throws Exception {
    Path store = Host.WORK.resolve("clear-store");
    Map<String, String> keys = new HashMap<>(KeyFiles.generate("main").settings());
    keys.putAll(Map.of("store", store.toString(), "encryption.key.pair.id", "main"));
    Map<String, String> plugin = new HashMap<>(keys);
    plugin.put("encryption.enabled", "true");
    try (Cluster cluster = Cluster.single("clear", plugin).start()) {
      Topic topic = new Topic(cluster, "secrets", Topic.TIERED);
      topic.write(300);
      topic.awaitTiered();
      List<Path> before = topic.objects(store, ".log");
      for (Map<String, String> settings : List.of(keys, Map.of("store", store.toString()))) {
        cluster.broker(1).stop();
        int logged = cluster.broker(1).log().length();
        cluster.tiering(settings).start();
        topic.write(300);
        await("a refusal", () -> cluster.broker(1).log().indexOf("clear text", logged) >= 0);
        assertEquals(before, topic.objects(store, ".log"));
      }
      String listed = Host.segue("ls", store, topic.partition, "--json").orFail();
      assertFalse(listed.contains("\"encrypted\": false"), listed);

      cluster.broker(1).stop();
      plugin.put("encryption.enabled", "false");
      cluster.tiering(plugin).start();
      topic.awaitTiered();
      listed = Host.segue("ls", store, topic.partition, "--json").orFail();
      assertContains(listed, "\"encrypted\": false");
    }
  }

  @Test
  void deletedRecordsAndTopicsStayDeleted() throws Exception {
    Path store = Host.WORK.resolve("deleted-store");
    Map<String, String> plugin = Map.of("store", store.toString());
    try (Cluster cluster = Cluster.single("deleted", plugin).start();
        Cluster restored = Cluster.single("deleted-restored", plugin).format();
        StallingS3 down = new StallingS3(Host.WORK.resolve("nothing"), 0)) {
      Topic trimmed = new Topic(cluster, "trimmed", Topic.TIERED);
      trimmed.write(600);
      trimmed.awaitTiered();
      checkTieringIsTurnedOff(cluster, store);
      Topic doomed = new Topic(cluster, "doomed", Topic.TIERED, 1024, List.of(List.of(1)));
      try (Producer<byte[], byte[]> producer = doomed.producer(Map.of("batch.size", "0"))) {
        doomed.write(producer, "doomed", SEGMENTS + 1);
      }
      doomed.awaitTiered();
      assertEquals(SEGMENTS, doomed.objects(store, MANIFEST).size());

      cluster.broker(1).stop();
      int logged = cluster.broker(1).log().length();
      cluster.tiering(down.settings("30s")).start();
      // Kafka deletes only the segments whose metadata it has loaded.
      doomed.write(1);
      await("a copy", () -> cluster.broker(1).log().indexOf("Copying ", logged) >= 0);
      long began = System.nanoTime();
      doomed.delete();
      new Topic(cluster, "next", Map.of());
      long millis = (System.nanoTime() - began) / 1_000_000;
      System.out.println(
          "Deleting " + SEGMENTS + " segments and creating a topic: " + millis + " ms");
      assertNotEquals(List.of(), doomed.objects(store, MANIFEST));

      cluster.broker(1).kill();
      cluster.tiering(plugin).start();
      await("the topic's objects to go", () -> doomed.objects(store, "").isEmpty());
      try (Admin admin = cluster.admin()) {
        admin.deleteRecords(Map.of(trimmed.partition, RecordsToDelete.beforeOffset(7))).all().get();
      }
      await(
          "the start",
          () -> Host.segue("ls", store, "--json").out().contains("\"start_offset\": 7,"));
      cluster.broker(1).kill();

      Host.segue("verify", store).orFail();
      String report = restore(store, restored, "--take-over").orFail();
      assertFalse(report.contains("doomed"), report);
      trimmed.keep(7, Long.parseLong(report.split("trimmed-0 +7 +")[1].split(" ")[0]) + 1);
      trimmed.moveTo(restored.start());
      trimmed.checkRead(READ_UNCOMMITTED);
    }
  }

  /** Kafka deletes all of its segments, and the topic goes on. */
  private static void checkTieringIsTurnedOff(Cluster cluster, Path store) throws Exception {
    Topic topic = new Topic(cluster, "untiered", Topic.TIERED);
    topic.write(300);
    topic.awaitTiered();
    List<AlterConfigOp> changes =
        Map.of("remote.storage.enable", "false", "remote.log.delete.on.disable", "true")
            .entrySet()
            .stream()
            .map(e -> new ConfigEntry(e.getKey(), e.getValue()))
            .map(entry -> new AlterConfigOp(entry, AlterConfigOp.OpType.SET))
            .toList();
    try (Admin admin = cluster.admin()) {
      ConfigResource resource = new ConfigResource(ConfigResource.Type.TOPIC, "untiered");
      admin.incrementalAlterConfigs(Map.of(resource, changes)).all().get();
    }
    await("its objects to go", () -> topic.objects(store, "").isEmpty());
    topic.set("remote.storage.enable", "true");
    topic.write(300);
    topic.awaitTiered();
    Host.segue("verify", store, topic.partition).orFail();
  }

  private static Host.Outcome restore(Path store, Cluster cluster, String flag) throws Exception {
    String folder = "--log-dir=" + cluster.broker(1).data();
    return Host.segue("restore", store, folder, "--metadata-partitions=1", flag);
  }
}
