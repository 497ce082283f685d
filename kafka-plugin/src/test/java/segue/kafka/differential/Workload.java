package segue.kafka.differential;

import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.NavigableMap;
import java.util.Optional;
import java.util.Random;
import java.util.Set;
import java.util.TreeMap;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewPartitionReassignment;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.ElectionType;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringSerializer;

/** Writes to three topics from a seed, and remembers every record and what became of it. */
final class Workload {
  static final String COMPACTED = "compacted";
  static final String EXPIRING = "expiring";
  static final String TRIMMED = "trimmed";
  static final List<String> TOPICS = List.of(COMPACTED, EXPIRING, TRIMMED);

  private static final int KEYS = 40;

  /** Whether a transaction is to abort is decided as it begins. */
  record Written(String key, String value, boolean aborted) {}

  /** By topic and offset. */
  final Map<String, NavigableMap<Long, Written>> written = new HashMap<>();

  /** The offset below which {@link #TRIMMED} has been deleted. */
  long deletedBelow;

  private final Random random;
  private final Admin admin;
  private final KafkaProducer<String, String> plain;
  private final List<KafkaProducer<String, String>> transactional = new ArrayList<>();

  /** For each producer that has a transaction open, whether it will abort. */
  private final Map<KafkaProducer<String, String>, Boolean> open = new HashMap<>();

  private long sent;

  Workload(Uploaders cluster, Random random) throws Exception {
    this.random = random;
    this.admin = Admin.create(cluster.clientConfig());
    Map<String, Map<String, String>> settings =
        Map.of(
            COMPACTED,
            Map.of(
                "cleanup.policy", "compact",
                "delete.retention.ms", "200",
                "min.cleanable.dirty.ratio", "0.01"),
            EXPIRING,
            Map.of("retention.bytes", "6000"),
            TRIMMED,
            Map.of());
    for (String topic : TOPICS) {
      Map<String, String> config = new HashMap<>(settings.get(topic));
      config.put("internal.segment.bytes", "2048");
      NewTopic wanted = new NewTopic(topic, Map.of(0, Uploaders.BROKERS)).configs(config);
      admin.createTopics(List.of(wanted)).all().get();
      written.put(topic, new TreeMap<>());
    }
    Map<String, Object> config = cluster.clientConfig();
    config.putAll(Map.of("batch.size", 600, "max.block.ms", 180_000, "linger.ms", 20));
    plain = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer());
    for (String codec : List.of("none", "lz4")) {
      config.put("transactional.id", codec);
      config.putAll(Map.of("compression.type", codec, "transaction.timeout.ms", 600_000));
      var producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer());
      producer.initTransactions();
      transactional.add(producer);
    }
  }

  /** Some transactions are left open, for a later call to end. */
  void write() throws Exception {
    for (int step = 0; step < 4; step++) {
      send(plain, false, 1 + random.nextInt(6));
      var producer = transactional.get(random.nextInt(transactional.size()));
      if (!open.containsKey(producer)) {
        producer.beginTransaction();
        open.put(producer, random.nextInt(3) == 0);
      }
      send(producer, open.get(producer), 1 + random.nextInt(4));
      if (random.nextBoolean()) {
        end(producer);
      }
    }
  }

  private void send(KafkaProducer<String, String> producer, boolean aborted, int count)
      throws Exception {
    record Sending(Future<RecordMetadata> result, Written record) {}
    List<Sending> all = new ArrayList<>();
    for (String topic : TOPICS) {
      for (int n = 0; n < count; n++) {
        String key = "k" + random.nextInt(KEYS);
        String value = random.nextInt(5) == 0 ? null : "v" + sent++ + "-".repeat(20);
        var result = producer.send(new ProducerRecord<>(topic, 0, key, value));
        all.add(new Sending(result, new Written(key, value, aborted)));
      }
    }
    producer.flush();
    for (Sending sending : all) {
      RecordMetadata stored = sending.result().get();
      written.get(stored.topic()).put(stored.offset(), sending.record());
    }
  }

  private void end(KafkaProducer<String, String> producer) {
    if (open.remove(producer)) {
      producer.abortTransaction();
    } else {
      producer.commitTransaction();
    }
  }

  /** Ends every transaction, and writes until the segments that hold the markers have closed. */
  Map<String, Long> finish() throws Exception {
    List.copyOf(open.keySet()).forEach(this::end);
    Map<String, Long> ends = new HashMap<>();
    written.forEach((topic, records) -> ends.put(topic, records.lastKey() + 1));
    for (int step = 0; step < 12; step++) {
      send(plain, false, 10);
    }
    return ends;
  }

  void deleteRecords() throws Exception {
    long last = written.get(TRIMMED).lastKey();
    deletedBelow = Math.max(deletedBelow, last - random.nextInt(200));
    var below = RecordsToDelete.beforeOffset(deletedBelow);
    admin.deleteRecords(Map.of(new TopicPartition(TRIMMED, 0), below)).all().get();
  }

  /** Returns false if the broker that was picked leads already, or has not caught up yet. */
  boolean changeLeader() throws Exception {
    TopicPartition partition = new TopicPartition(TOPICS.get(random.nextInt(TOPICS.size())), 0);
    List<Integer> replicas = random.nextBoolean() ? List.of(1, 2) : List.of(2, 1);
    var order = Optional.of(new NewPartitionReassignment(replicas));
    admin.alterPartitionReassignments(Map.of(partition, order)).all().get();
    try {
      var election = admin.electLeaders(ElectionType.PREFERRED, Set.of(partition));
      return election.partitions().get().get(partition).isEmpty();
    } catch (ExecutionException e) {
      return false;
    }
  }

  /** Returns once both brokers are in step on every topic, so that either may crash. */
  void awaitReplicas() throws Exception {
    while (admin.describeTopics(TOPICS).allTopicNames().get().values().stream()
        .anyMatch(topic -> topic.partitions().get(0).isr().size() < Uploaders.BROKERS.size())) {
      Thread.sleep(Duration.ofMillis(200).toMillis());
    }
  }
}
