package segue.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static segue.kafka.Checks.await;

import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.IsolationLevel;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.TopicPartitionInfo;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** One partition of a topic, used through Kafka's own clients. It remembers what was written. */
final class Topic {
  /** Tiers every closed segment and keeps only the active one locally. */
  static final Map<String, String> TIERED =
      Map.of("remote.storage.enable", "true", "local.retention.bytes", "1");

  /** About 120 records. A small segment makes many borders in little time. */
  static final int SMALL_SEGMENT = 64 * 1024;

  static final String ABORTED = "aborted";

  record Row(long offset, long timestamp, String value) {}

  final TopicPartition partition;
  private final List<Row> written = new ArrayList<>();
  private Cluster cluster;
  private int serial;
  private long timestamp;

  /** Creates it, on the first broker. */
  Topic(Cluster cluster, String name, Map<String, String> settings) throws Exception {
    this(cluster, name, settings, SMALL_SEGMENT, List.of(List.of(1)));
  }

  /** Creates it with a partition for each list of replicas, and stands for the first. */
  Topic(
      Cluster cluster,
      String name,
      Map<String, String> settings,
      int segmentBytes,
      List<List<Integer>> replicas)
      throws Exception {
    this(cluster, new TopicPartition(name, 0));
    Map<String, String> config = new HashMap<>(settings);
    config.put(segmentSetting(cluster), Integer.toString(segmentBytes));
    Map<Integer, List<Integer>> assignment = new HashMap<>();
    replicas.forEach(brokers -> assignment.put(assignment.size(), brokers));
    try (Admin admin = cluster.admin()) {
      admin.createTopics(List.of(new NewTopic(name, assignment).configs(config))).all().get();
    }
    // Waits for the leader, and with it the partition's folder.
    endOffset(IsolationLevel.READ_UNCOMMITTED);
  }

  /** Stands for a partition that exists, and is empty. */
  Topic(Cluster cluster, TopicPartition partition) {
    this.cluster = cluster;
    this.partition = partition;
  }

  /** The setting by which a segment can be under 1 MiB. */
  static String segmentSetting(Cluster cluster) {
    return cluster.kafka.isAtLeast("4.1") ? "internal.segment.bytes" : "segment.bytes";
  }

  Cluster cluster() {
    return cluster;
  }

  void moveTo(Cluster other) {
    cluster = other;
  }

  /** Expects only the records that are within these offsets. */
  void keep(long start, long end) {
    written.removeIf(row -> row.offset() < start || row.offset() >= end);
  }

  TopicPartitionInfo describe() throws Exception {
    try (Admin admin = cluster.admin()) {
      return admin
          .describeTopics(List.of(partition.topic()))
          .allTopicNames()
          .get()
          .get(partition.topic())
          .partitions()
          .get(partition.partition());
    }
  }

  void awaitInSync(Integer... brokers) throws Exception {
    await(
        partition + " to be in sync on " + List.of(brokers),
        () ->
            describe().isr().stream()
                .map(node -> node.id())
                .sorted()
                .toList()
                .equals(List.of(brokers)));
  }

  void set(String key, String value) throws Exception {
    ConfigResource resource = new ConfigResource(ConfigResource.Type.TOPIC, partition.topic());
    Collection<AlterConfigOp> change =
        List.of(new AlterConfigOp(new ConfigEntry(key, value), AlterConfigOp.OpType.SET));
    try (Admin admin = cluster.admin()) {
      admin.incrementalAlterConfigs(Map.of(resource, change)).all().get();
    }
  }

  void delete() throws Exception {
    try (Admin admin = cluster.admin()) {
      admin.deleteTopics(List.of(partition.topic())).all().get();
    }
  }

  void write(int count) throws Exception {
    try (Producer<byte[], byte[]> producer = producer(Map.of())) {
      write(producer, "plain", count);
    }
  }

  /** Interleaved commits and aborts, and one abort whose marker is several segments on. */
  void writeTransactions() throws Exception {
    try (Producer<byte[], byte[]> slow = transactionalProducer("slow");
        Producer<byte[], byte[]> first = transactionalProducer("first");
        Producer<byte[], byte[]> second = transactionalProducer("second")) {
      slow.beginTransaction();
      write(slow, ABORTED, 10);
      for (int round = 0; round < 6; round++) {
        Producer<byte[], byte[]> committer = round % 2 == 0 ? first : second;
        Producer<byte[], byte[]> aborter = round % 2 == 0 ? second : first;
        committer.beginTransaction();
        aborter.beginTransaction();
        write(aborter, ABORTED, 30);
        write(committer, "committed", 40);
        committer.commitTransaction();
        write(aborter, ABORTED, 30);
        aborter.abortTransaction();
      }
      slow.abortTransaction();
    }
    // The coordinator acknowledges the end of a transaction before it writes the marker.
    await(
        "the last marker",
        () ->
            endOffset(IsolationLevel.READ_COMMITTED) == endOffset(IsolationLevel.READ_UNCOMMITTED));
    // Puts every marker in a closed segment.
    write(300);
  }

  /** What a consumer should see. */
  List<Row> expected(IsolationLevel isolation) {
    boolean all = isolation == IsolationLevel.READ_UNCOMMITTED;
    return written.stream().filter(row -> all || !row.value().startsWith(ABORTED)).toList();
  }

  /** Reads from the log start, and requires exactly what was written. */
  void checkRead(IsolationLevel isolation) throws Exception {
    try (Consumer<byte[], byte[]> consumer = consumer(isolation, 0)) {
      consumer.seekToBeginning(List.of(partition));
      assertIterableEquals(expected(isolation), readToEnd(consumer));
    }
  }

  List<Row> readToEnd(Consumer<byte[], byte[]> consumer) throws Exception {
    List<Row> rows = new ArrayList<>();
    long last = written.isEmpty() ? -1 : written.get(written.size() - 1).offset();
    await(
        "the end of " + partition,
        () -> {
          for (ConsumerRecord<byte[], byte[]> found : consumer.poll(Duration.ofMillis(100))) {
            rows.add(new Row(found.offset(), found.timestamp(), new String(found.value(), UTF_8)));
          }
          return consumer.assignment().contains(partition) && consumer.position(partition) > last;
        });
    return rows;
  }

  long awaitTiered() throws Exception {
    return awaitTiered(1);
  }

  /** Waits until a broker has only the active segment, and returns its base offset. */
  long awaitTiered(int broker) throws Exception {
    Path folder = folder(broker);
    await("the tiering of " + partition, () -> Host.files(folder, ".log").size() == 1);
    long localStart = Host.baseOffset(Host.files(folder, ".log").get(0));
    assertTrue(localStart > 0, partition + " has only ever had one segment");
    return localStart;
  }

  /** Its objects in a folder store whose names end so, in order. */
  List<Path> objects(Path store, String suffix) throws IOException {
    List<Path> objects = new ArrayList<>();
    for (Path topic : Host.files(store, "")) {
      if (topic.getFileName().toString().matches(partition.topic() + "-.{22}")) {
        objects.addAll(Host.files(topic.resolve("" + partition.partition()), suffix));
      }
    }
    return objects;
  }

  Path folder(int broker) {
    return cluster.broker(broker).data().resolve(partition.toString());
  }

  Consumer<byte[], byte[]> consumer(IsolationLevel isolation, long offset) throws IOException {
    Map<String, Object> config = cluster.clientConfig();
    config.put(
        "isolation.level",
        isolation == IsolationLevel.READ_COMMITTED ? "read_committed" : "read_uncommitted");
    // A lost offset must be an error, not a jump.
    config.put("auto.offset.reset", "none");
    // A poll is then one fetch.
    config.put("max.poll.records", Integer.MAX_VALUE);
    // Closing waits for the fetch in flight.
    config.put("fetch.max.wait.ms", 20);
    Consumer<byte[], byte[]> consumer =
        new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    consumer.assign(List.of(partition));
    consumer.seek(partition, offset);
    return consumer;
  }

  Producer<byte[], byte[]> producer(Map<String, String> settings) throws IOException {
    Map<String, Object> config = cluster.clientConfig();
    config.putAll(settings);
    return new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
  }

  Producer<byte[], byte[]> transactionalProducer(String role) throws IOException {
    Producer<byte[], byte[]> producer =
        producer(Map.of("transactional.id", partition + "-" + role));
    producer.initTransactions();
    return producer;
  }

  void write(Producer<byte[], byte[]> producer, String label, int count) throws Exception {
    List<String> values = new ArrayList<>();
    List<Future<RecordMetadata>> sent = new ArrayList<>();
    for (; values.size() < count; serial++) {
      String value = "%-500s".formatted(label + "-" + serial).replace(' ', '.');
      // Later than every record before it, and than the markers, which have the broker's time.
      timestamp = Math.max(timestamp + 1, System.currentTimeMillis() + 1000);
      values.add(value);
      ProducerRecord<byte[], byte[]> record =
          new ProducerRecord<>(
              partition.topic(), partition.partition(), timestamp, null, value.getBytes(UTF_8));
      sent.add(producer.send(record));
    }
    producer.flush();
    for (int i = 0; i < count; i++) {
      RecordMetadata stored = sent.get(i).get();
      written.add(new Row(stored.offset(), stored.timestamp(), values.get(i)));
    }
  }

  long endOffset(IsolationLevel isolation) throws IOException {
    try (Consumer<byte[], byte[]> consumer = consumer(isolation, 0)) {
      return consumer.endOffsets(List.of(partition)).get(partition);
    }
  }
}
