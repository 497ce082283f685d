import static java.nio.charset.StandardCharsets.UTF_8;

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
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** A topic of one partition, used through Kafka's own clients. It remembers what was written. */
final class Topic {
  /** Tiers every closed segment and keeps only the active one locally. */
  static final Map<String, String> TIERED =
      Map.of("remote.storage.enable", "true", "local.retention.bytes", "1");

  /** About 120 records. A small segment makes many borders in little time. */
  static final int SMALL_SEGMENT = 64 * 1024;

  private static final String ABORTED = "aborted";

  record Row(long offset, long timestamp, String value) {}

  final TopicPartition partition;
  private final Broker broker;
  private final List<Row> written = new ArrayList<>();
  private final long firstTimestamp = System.currentTimeMillis();

  Topic(Broker broker, String name, Map<String, String> settings) throws Exception {
    this(broker, name, settings, SMALL_SEGMENT);
  }

  Topic(Broker broker, String name, Map<String, String> settings, int segmentBytes)
      throws Exception {
    this.broker = broker;
    this.partition = new TopicPartition(name, 0);
    Map<String, String> config = new HashMap<>(settings);
    // Unlike segment.bytes, it can be under 1 MiB.
    config.put("internal.segment.bytes", Integer.toString(segmentBytes));
    try (Admin admin = Admin.create(broker.clientConfig())) {
      admin.createTopics(List.of(new NewTopic(name, 1, (short) 1).configs(config))).all().get();
    }
    // Waits for the leader, and with it the partition's folder.
    endOffset(IsolationLevel.READ_UNCOMMITTED);
  }

  void set(String key, String value) throws Exception {
    ConfigResource resource = new ConfigResource(ConfigResource.Type.TOPIC, partition.topic());
    Collection<AlterConfigOp> change =
        List.of(new AlterConfigOp(new ConfigEntry(key, value), AlterConfigOp.OpType.SET));
    try (Admin admin = Admin.create(broker.clientConfig())) {
      admin.incrementalAlterConfigs(Map.of(resource, change)).all().get();
    }
  }

  void delete() throws Exception {
    try (Admin admin = Admin.create(broker.clientConfig())) {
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
    Check.await(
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

  /** Reads from offset 0, and requires exactly what was written. */
  void checkRead(IsolationLevel isolation) throws Exception {
    try (Consumer<byte[], byte[]> consumer = consumer(isolation, 0)) {
      Check.sameItems(expected(isolation), readToEnd(consumer));
    }
  }

  List<Row> readToEnd(Consumer<byte[], byte[]> consumer) throws Exception {
    List<Row> rows = new ArrayList<>();
    long last = written.get(written.size() - 1).offset();
    Check.await(
        "the end of " + partition,
        () -> {
          for (ConsumerRecord<byte[], byte[]> found : consumer.poll(Duration.ofMillis(100))) {
            rows.add(new Row(found.offset(), found.timestamp(), new String(found.value(), UTF_8)));
          }
          return consumer.position(partition) > last;
        });
    return rows;
  }

  /** Waits until only the active segment is local, and returns its base offset. */
  long awaitTiered() throws Exception {
    Check.await("the tiering of " + partition, () -> Host.files(folder(), ".log").size() == 1);
    long localStart = Host.baseOffset(Host.files(folder(), ".log").get(0));
    Check.that(localStart > 0, partition + " has only ever had one segment");
    return localStart;
  }

  Path folder() {
    return broker.data().resolve(partition.toString());
  }

  Consumer<byte[], byte[]> consumer(IsolationLevel isolation, long offset) throws IOException {
    Map<String, Object> config = broker.clientConfig();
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
    Map<String, Object> config = broker.clientConfig();
    config.putAll(settings);
    return new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
  }

  private Producer<byte[], byte[]> transactionalProducer(String role) throws IOException {
    Producer<byte[], byte[]> producer =
        producer(Map.of("transactional.id", partition + "-" + role));
    producer.initTransactions();
    return producer;
  }

  private void write(Producer<byte[], byte[]> producer, String label, int count) throws Exception {
    List<String> values = new ArrayList<>();
    List<Future<RecordMetadata>> sent = new ArrayList<>();
    for (int serial = written.size(); values.size() < count; serial++) {
      String value = "%-500s".formatted(label + "-" + serial).replace(' ', '.');
      Long timestamp = firstTimestamp + serial;
      values.add(value);
      ProducerRecord<byte[], byte[]> record =
          new ProducerRecord<>(partition.topic(), 0, timestamp, null, value.getBytes(UTF_8));
      sent.add(producer.send(record));
    }
    producer.flush();
    for (int i = 0; i < count; i++) {
      RecordMetadata stored = sent.get(i).get();
      written.add(new Row(stored.offset(), stored.timestamp(), values.get(i)));
    }
  }

  private long endOffset(IsolationLevel isolation) throws IOException {
    try (Consumer<byte[], byte[]> consumer = consumer(isolation, 0)) {
      return consumer.endOffsets(List.of(partition)).get(partition);
    }
  }
}
