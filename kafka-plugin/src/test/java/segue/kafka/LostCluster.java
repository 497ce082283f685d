package segue.kafka;

import static org.apache.kafka.common.IsolationLevel.READ_COMMITTED;
import static org.apache.kafka.common.IsolationLevel.READ_UNCOMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static segue.kafka.Checks.assertContains;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Fills a cluster, destroys it, and knows what a restore must bring back. */
final class LostCluster {
  private static final long DELETED_BELOW = 250;

  final Path store;
  final Path described;
  private final List<Topic> tiered = new ArrayList<>();
  private final List<Topic> idle = new ArrayList<>();
  private final Map<Topic, Long> ends = new HashMap<>();
  private final Topic payments;
  private Map<Path, String> objects;

  LostCluster(Cluster cluster, Path store) throws Exception {
    this.store = store;
    this.described = store.resolveSibling(store.getFileName() + ".txt");
    List<Integer> all = IntStream.rangeClosed(1, cluster.brokers().size()).boxed().toList();
    Map<String, String> settings = new HashMap<>(Topic.TIERED);
    settings.putAll(Map.of("max.message.bytes", "60000", "retention.ms", "86400000"));
    int size = Topic.SMALL_SEGMENT;
    Topic orders = new Topic(cluster, "orders", settings, size, List.of(all, all, all, all));
    Topic trimmed = new Topic(cluster, "trimmed", settings, size, List.of(all));
    payments = new Topic(cluster, "payments", settings, size, List.of(all));
    tiered.addAll(List.of(orders, other(cluster, "orders", 2), trimmed, payments));
    idle.addAll(List.of(other(cluster, "orders", 1), other(cluster, "orders", 3)));
    idle.add(new Topic(cluster, "unused", Map.of(), size, List.of(all)));

    for (Topic topic : tiered) {
      topic.write(400);
    }
    cluster.broker(1).stop();
    cluster.start();
    try (Admin admin = cluster.admin()) {
      trimmed.awaitTiered();
      RecordsToDelete below = RecordsToDelete.beforeOffset(DELETED_BELOW);
      admin.deleteRecords(Map.of(trimmed.partition, below)).all().get();
    }
    trimmed.keep(DELETED_BELOW, Long.MAX_VALUE);
    payments.writeTransactions();
    destroy(cluster);
  }

  /** Writes more, tiers all but the tail, saves the topics' description, and deletes every node. */
  void destroy(Cluster cluster) throws Exception {
    for (Topic topic : tiered) {
      topic.set(Topic.segmentSetting(cluster), "" + Topic.SMALL_SEGMENT);
      topic.set("local.retention.bytes", "1");
      topic.write(400);
    }
    // Its marker is in the tail, so the bucket has it as open.
    try (Producer<byte[], byte[]> producer = payments.transactionalProducer("last")) {
      producer.beginTransaction();
      payments.write(producer, Topic.ABORTED, 300);
      producer.commitTransaction();
    }
    for (Topic topic : tiered) {
      ends.put(topic, topic.awaitTiered(topic.describe().leader().id()));
      topic.keep(0, ends.get(topic));
    }
    Files.writeString(
        described,
        cluster.kafka.tool(
            "org.apache.kafka.tools.TopicCommand",
            "--bootstrap-server",
            cluster.bootstrap(),
            "--describe"));
    cluster.destroy();
    objects = segmentObjects();
    assertFalse(objects.isEmpty());
  }

  /** Runs {@code segue restore} on the store, and requires a report of what was tiered. */
  String restore(Object... arguments) throws Exception {
    List<Object> command = new ArrayList<>(List.of("restore", store, "--topics", described));
    command.addAll(List.of(arguments));
    if (!command.contains("--read-only")) {
      // The cluster was lost only seconds ago.
      command.add("--take-over");
    }
    String report = Host.segue(command.toArray()).orFail();
    for (Topic topic : tiered) {
      long first = topic.expected(READ_UNCOMMITTED).get(0).offset();
      String row = topic.partition + " " + first + " " + (ends.get(topic) - 1) + " ";
      assertContains(report.replaceAll(" +", " "), row);
    }
    assertContains(report, "payments-0: aborted: ");
    return report;
  }

  /** Requires every tiered record at its old offset, and the topics as they were. */
  void checkServedBy(Cluster cluster) throws Exception {
    for (Topic topic : tiered) {
      topic.moveTo(cluster);
      topic.checkRead(READ_UNCOMMITTED);
      topic.checkRead(READ_COMMITTED);
      assertEquals(topic.endOffset(READ_UNCOMMITTED), topic.endOffset(READ_COMMITTED));
      checkTimes(topic);
    }
    for (Topic topic : idle) {
      topic.moveTo(cluster);
      assertEquals(0, topic.endOffset(READ_UNCOMMITTED));
    }
    checkGroup(cluster);
    try (Admin admin = cluster.admin()) {
      ConfigResource orders = new ConfigResource(ConfigResource.Type.TOPIC, "orders");
      var settings = admin.describeConfigs(List.of(orders)).all().get().get(orders);
      assertEquals("60000", settings.get("max.message.bytes").value());
      assertEquals("-1", settings.get("retention.ms").value());
    }
    checkObjectsAreKept();
  }

  /** Runs the restore's script with Kafka's own tools, and once more as after a failure. */
  void finish(Cluster cluster) throws Exception {
    String script = Files.readString(cluster.broker(1).data().resolve("segue-finish.sh"));
    String home = cluster.kafka.isAtLeast("4.4") ? "org.apache.kafka.tools" : "kafka.admin";
    Map<String, String> tools =
        Map.of(
            "kafka-configs.sh",
            home + ".ConfigCommand",
            "kafka-consumer-groups.sh",
            "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand");
    for (var tool : tools.entrySet()) {
      List<String> command = cluster.kafka.command(List.of(), tool.getValue());
      script = script.replace(tool.getKey(), String.join(" ", command));
    }
    List<String> run = List.of("sh", "-c", script, "sh", "--bootstrap-server", cluster.bootstrap());
    String groups = "billing:trimmed";
    assertEquals(2, Host.run(Map.of("GROUP_TOPICS", groups, "RESUME_AT", "today"), run).status());
    Host.run(Map.of("GROUP_TOPICS", groups, "RESUME_AT", "1970-01-02T00:00:00Z"), run).orFail();
    Host.run(Map.of(), run).orFail();
    try (Admin admin = cluster.admin()) {
      var offsets = admin.listConsumerGroupOffsets("billing").partitionsToOffsetAndMetadata().get();
      assertEquals(DELETED_BELOW, offsets.get(new TopicPartition("trimmed", 0)).offset());
      ConfigResource orders = new ConfigResource(ConfigResource.Type.TOPIC, "orders");
      var settings = admin.describeConfigs(List.of(orders)).all().get().get(orders);
      assertEquals("86400000", settings.get("retention.ms").value());
    }
  }

  void awaitInSync(Integer... brokers) throws Exception {
    for (Topic topic : tiered) {
      topic.awaitInSync(brokers);
    }
  }

  void append() throws Exception {
    for (Topic topic : tiered) {
      topic.set(Topic.segmentSetting(topic.cluster()), "" + Topic.SMALL_SEGMENT);
      topic.write(300);
    }
  }

  void checkObjectsAreKept() throws Exception {
    Map<Path, String> now = segmentObjects();
    objects.forEach((file, digest) -> assertEquals(digest, now.get(file), file::toString));
  }

  boolean hasNewObjects() throws Exception {
    return !objects.keySet().containsAll(segmentObjects().keySet());
  }

  private Map<Path, String> segmentObjects() throws Exception {
    return Host.contents(store, ".*\\.(log|indexes|rsm-manifest)");
  }

  private static void checkTimes(Topic topic) throws Exception {
    List<Topic.Row> rows = topic.expected(READ_UNCOMMITTED);
    try (Consumer<byte[], byte[]> consumer = topic.consumer(READ_UNCOMMITTED, 0)) {
      for (Topic.Row row :
          List.of(rows.get(0), rows.get(rows.size() / 2), rows.get(rows.size() - 1))) {
        var found = consumer.offsetsForTimes(Map.of(topic.partition, row.timestamp()));
        assertEquals(row.offset(), found.get(topic.partition).offset());
      }
    }
  }

  private void checkGroup(Cluster cluster) throws Exception {
    Map<String, Object> config = cluster.clientConfig();
    config.put("group.id", "group-" + System.nanoTime());
    config.putAll(Map.of("auto.offset.reset", "earliest", "isolation.level", "read_committed"));
    try (Consumer<byte[], byte[]> consumer =
        new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
      consumer.subscribe(List.of(payments.partition.topic()));
      assertIterableEquals(payments.expected(READ_COMMITTED), payments.readToEnd(consumer));
      consumer.commitSync();
    }
  }

  private static Topic other(Cluster cluster, String topic, int partition) {
    return new Topic(cluster, new TopicPartition(topic, partition));
  }
}
