package segue.kafka;

import static org.apache.kafka.clients.consumer.ConsumerConfig.GROUP_ID_CONFIG;

import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerGroupMetadata;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Seeded clients of every kind, which tell a {@link Ledger} all that they do until closed. */
final class Load implements AutoCloseable {
  static final int PARTITIONS = 3;

  /** The group of the loop that copies {@code orders} to {@code copies}, exactly once. */
  static final String COPIER = "copier";

  /** A group that commits its own place in {@code events}. */
  static final String READER = "reader";

  private static final Map<String, String> COMPACTED =
      Map.of(
          "cleanup.policy", "compact",
          "min.cleanable.dirty.ratio", "0.01",
          "delete.retention.ms", "1000");

  static final Map<String, Map<String, String>> TOPICS =
      Map.of(
          "orders",
          Topic.TIERED,
          "payments",
          Topic.TIERED,
          "trimmed",
          Topic.TIERED,
          "events",
          Map.of(),
          "accounts",
          Map.of("max.message.bytes", "70000"),
          "copies",
          Map.of(),
          "users",
          COMPACTED);

  private final ExecutorService threads = Executors.newCachedThreadPool();
  private final List<Producer<String, String>> producers = new ArrayList<>();
  private final Map<String, Object> config;
  private final Ledger ledger;

  Load(Cluster cluster, Ledger ledger, long seed) {
    this.config = cluster.clientConfig();
    this.ledger = ledger;
    Random seeds = new Random(seed);
    List<Function<Random, Callable<?>>> clients =
        List.of(
            random -> () -> write(random),
            random -> () -> transact(random, "till"),
            random -> () -> transact(random, "bank"),
            random -> this::copy,
            random -> this::read,
            random -> () -> trim(random));
    for (Function<Random, Callable<?>> client : clients) {
      Callable<?> work = client.apply(new Random(seeds.nextLong()));
      threads.submit(() -> again(work));
    }
  }

  static void createTopics(Cluster cluster) throws Exception {
    List<NewTopic> topics = new ArrayList<>();
    TOPICS.forEach(
        (name, own) -> {
          Map<String, String> settings = new HashMap<>(own);
          settings.put(Topic.segmentSetting(cluster), "" + Topic.SMALL_SEGMENT);
          short replicas = (short) cluster.brokers().size();
          topics.add(new NewTopic(name, PARTITIONS, replicas).configs(settings));
        });
    try (Admin admin = cluster.admin()) {
      admin.createTopics(topics).all().get();
    }
  }

  static List<TopicPartition> partitions(String topic) {
    List<TopicPartition> all = new ArrayList<>();
    while (all.size() < PARTITIONS) {
      all.add(new TopicPartition(topic, all.size()));
    }
    return all;
  }

  /** It reads only what is committed. */
  static Consumer<String, String> consumer(Map<String, Object> cluster, String group) {
    Map<String, Object> config = new HashMap<>(cluster);
    config.putAll(Map.of(GROUP_ID_CONFIG, group, "enable.auto.commit", false));
    config.putAll(Map.of("isolation.level", "read_committed", "auto.offset.reset", "earliest"));
    config.put("fetch.max.wait.ms", 100);
    return new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer());
  }

  /** A client that an election has made fail starts afresh, as an application would. */
  private Void again(Callable<?> client) throws Exception {
    while (!threads.isShutdown()) {
      try {
        client.call();
      } catch (RuntimeException | ExecutionException failure) {
        Thread.sleep(200);
      }
    }
    return null;
  }

  private Void write(Random random) throws Exception {
    Producer<String, String> producer = producer(Map.of());
    while (!threads.isShutdown()) {
      for (String topic : List.of("orders", "trimmed", "events", "users")) {
        String key = topic.equals("users") ? "user-" + random.nextInt(60) : null;
        int partition = key == null ? random.nextInt(PARTITIONS) : key.hashCode() & 1;
        String value = key != null && random.nextInt(8) == 0 ? null : ledger.newValue();
        send(producer, new ProducerRecord<>(topic, partition, key, value), null);
      }
      Thread.sleep(25);
    }
    return null;
  }

  private Void transact(Random random, String id) throws Exception {
    Producer<String, String> producer = producer(Map.of("transactional.id", id));
    producer.initTransactions();
    while (!threads.isShutdown()) {
      Ledger.Transaction transaction = new Ledger.Transaction();
      producer.beginTransaction();
      for (int left = 2 + random.nextInt(8); left > 0; left--) {
        String topic = left % 2 == 0 ? "payments" : "accounts";
        int partition = random.nextInt(PARTITIONS);
        send(
            producer, new ProducerRecord<>(topic, partition, null, ledger.newValue()), transaction);
        Thread.sleep(random.nextInt(40));
      }
      producer.flush();
      if (random.nextInt(5) == 0) {
        producer.abortTransaction();
      } else {
        transaction.commit(producer);
      }
    }
    return null;
  }

  private Void copy() throws Exception {
    Producer<String, String> producer = producer(Map.of("transactional.id", COPIER));
    producer.initTransactions();
    Consumer<String, String> consumer = consumer(config, COPIER);
    try {
      consumer.assign(partitions("orders"));
      ConsumerGroupMetadata group = consumer.groupMetadata();
      while (!threads.isShutdown()) {
        Thread.sleep(200);
        Map<TopicPartition, OffsetAndMetadata> offsets = new HashMap<>();
        Ledger.Transaction transaction = new Ledger.Transaction();
        var records = consumer.poll(Duration.ofMillis(100));
        if (records.isEmpty()) {
          continue;
        }
        producer.beginTransaction();
        for (ConsumerRecord<String, String> order : records) {
          String key = order.partition() + " " + order.offset();
          int partition = (int) (order.offset() % PARTITIONS);
          send(
              producer,
              new ProducerRecord<>("copies", partition, key, ledger.newValue()),
              transaction);
          offsets.put(
              new TopicPartition(order.topic(), order.partition()),
              new OffsetAndMetadata(order.offset() + 1, order.leaderEpoch(), ""));
        }
        producer.sendOffsetsToTransaction(offsets, group);
        transaction.commit(producer);
      }
    } finally {
      consumer.close(CloseOptions.timeout(Duration.ZERO));
    }
    return null;
  }

  private Void read() throws Exception {
    Consumer<String, String> consumer = consumer(config, READER);
    try {
      consumer.subscribe(List.of("events"));
      while (!threads.isShutdown()) {
        Thread.sleep(300);
        Map<TopicPartition, OffsetAndMetadata> offsets = new HashMap<>();
        for (ConsumerRecord<String, String> event : consumer.poll(Duration.ofMillis(100))) {
          offsets.put(
              new TopicPartition(event.topic(), event.partition()),
              new OffsetAndMetadata(event.offset() + 1, event.leaderEpoch(), "mine"));
        }
        consumer.commitSync(offsets);
        offsets.forEach((partition, next) -> ledger.committed(partition, next.offset()));
      }
    } finally {
      consumer.close(CloseOptions.timeout(Duration.ZERO));
    }
    return null;
  }

  private Void trim(Random random) throws Exception {
    Admin admin = Admin.create(config);
    try {
      while (!threads.isShutdown()) {
        Thread.sleep(1000 + random.nextInt(3000));
        String topic = random.nextBoolean() ? "trimmed" : "events";
        TopicPartition partition = new TopicPartition(topic, random.nextInt(PARTITIONS));
        long below = ledger.beginDelete(partition, random.nextDouble());
        admin.deleteRecords(Map.of(partition, RecordsToDelete.beforeOffset(below))).all().get();
        ledger.deleted(partition, below);
      }
    } finally {
      admin.close(Duration.ZERO);
    }
    return null;
  }

  private void send(
      Producer<String, String> producer,
      ProducerRecord<String, String> record,
      Ledger.Transaction transaction) {
    producer.send(record, ledger.sent(record, transaction));
  }

  private synchronized Producer<String, String> producer(Map<String, String> settings) {
    if (threads.isShutdown()) {
      throw new IllegalStateException("the load has ended");
    }
    Map<String, Object> own = new HashMap<>(config);
    own.putAll(settings);
    producers.add(new KafkaProducer<>(own, new StringSerializer(), new StringSerializer()));
    return producers.get(producers.size() - 1);
  }

  @Override
  public void close() {
    synchronized (this) {
      threads.shutdownNow();
    }
    producers.forEach(producer -> producer.close(Duration.ZERO));
    try {
      threads.awaitTermination(Checks.TIMEOUT.toSeconds(), TimeUnit.SECONDS);
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
    }
  }
}
