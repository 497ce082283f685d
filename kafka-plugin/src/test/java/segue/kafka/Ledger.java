package segue.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static segue.kafka.Checks.await;

import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;

/** All that a {@link Load} sent and was told, and so what a restored cluster must have. */
final class Ledger {
  /** What was acknowledged this many milliseconds before the loss must come back. */
  private static final long PROMISE = 10_000;

  private static final long NEVER = Long.MAX_VALUE;

  static final class Transaction {
    private final List<Sent> records = new ArrayList<>();
    private volatile boolean mayBeCommitted;
    private volatile long committed = NEVER;

    void commit(Producer<?, ?> producer) {
      mayBeCommitted = true;
      producer.commitTransaction();
      committed = System.currentTimeMillis();
    }
  }

  private static final class Sent {
    private ProducerRecord<String, String> record;
    private Transaction transaction;
    private long offset = -1;
    private long acknowledged = NEVER;
    private boolean isBack;
  }

  /** A log start, or a group's offset. */
  private record Mark(TopicPartition partition, long offset, long time) {}

  /** The age in milliseconds of the oldest record, and of the oldest commit, that were lost. */
  record Loss(long record, long transaction, int restored) {}

  private final AtomicLong serial = new AtomicLong();
  private final List<Sent> sent = new ArrayList<>();
  private final List<Mark> deletions = new ArrayList<>();
  private final List<Mark> commits = new ArrayList<>();
  private final Map<TopicPartition, Long> mayBeDeleted = new HashMap<>();

  String newValue() {
    return "%-500d".formatted(serial.incrementAndGet());
  }

  synchronized Callback sent(ProducerRecord<String, String> record, Transaction transaction) {
    Sent one = new Sent();
    one.record = record;
    one.transaction = transaction;
    sent.add(one);
    if (transaction != null) {
      transaction.records.add(one);
    }
    return (stored, failure) -> {
      synchronized (this) {
        if (failure == null && stored.hasOffset()) {
          one.offset = stored.offset();
          one.acknowledged = System.currentTimeMillis();
        }
      }
    };
  }

  synchronized void committed(TopicPartition partition, long offset) {
    commits.add(new Mark(partition, offset, System.currentTimeMillis()));
  }

  /** Returns the offset below which this share of a partition lies. */
  synchronized long beginDelete(TopicPartition partition, double share) {
    long end = of(partition).stream().mapToLong(one -> one.offset).max().orElse(0);
    return mayBeDeleted.merge(partition, (long) (Math.max(0, end) * share), Math::max);
  }

  synchronized void deleted(TopicPartition partition, long below) {
    deletions.add(new Mark(partition, below, System.currentTimeMillis()));
  }

  /** Checks a cluster that was restored after a loss at {@code lost}, and goes on from it. */
  synchronized Loss check(Cluster cluster, long lost) throws Exception {
    Map<TopicPartition, List<ConsumerRecord<String, String>>> logs = new HashMap<>();
    Map<TopicPartition, Long> starts;
    Map<TopicPartition, Long> ends;
    try (Consumer<String, String> consumer = Load.consumer(cluster.clientConfig(), "check")) {
      Load.TOPICS.keySet().stream()
          .flatMap(topic -> Load.partitions(topic).stream())
          .forEach(partition -> logs.put(partition, new ArrayList<>()));
      starts = consumer.beginningOffsets(logs.keySet(), Checks.TIMEOUT);
      ends = consumer.endOffsets(logs.keySet(), Checks.TIMEOUT);
      consumer.assign(logs.keySet());
      await(
          "the end of every partition",
          () -> {
            var records = consumer.poll(Duration.ofMillis(100));
            records.partitions().forEach(p -> logs.get(p).addAll(records.records(p)));
            return ends.keySet().stream().allMatch(p -> consumer.position(p) >= ends.get(p));
          });
    }
    sent.forEach(one -> one.isBack = false);
    logs.forEach(this::checkRead);
    long due = lost - PROMISE;
    long record = lost;
    long transaction = lost;
    for (Sent one : sent) {
      TopicPartition partition = partitionOf(one);
      boolean isGone =
          partition.topic().equals("users")
              ? one.offset < ends.get(partition)
              : one.offset < starts.get(partition);
      if (one.transaction != null) {
        List<Sent> all = one.transaction.records;
        assertEquals(all.get(0).isBack, one.isBack, () -> "torn at " + place(one));
        assertTrue(one.transaction.mayBeCommitted || !one.isBack, () -> "aborted: " + place(one));
        transaction = Math.min(transaction, one.isBack ? NEVER : one.transaction.committed);
      } else if (!one.isBack && !isGone) {
        record = Math.min(record, one.acknowledged);
      }
      assertTrue(Math.min(record, transaction) > due, () -> "lost: " + place(one));
    }
    starts.forEach(
        (partition, start) -> {
          assertTrue(
              start >= latest(deletions, partition, due), partition + " has deleted records");
          assertTrue(start <= mayBeDeleted.getOrDefault(partition, 0L), partition + " starts late");
        });
    Load.partitions("users").forEach(p -> checkCompacted(p, logs.get(p), ends.get(p)));
    checkGroups(cluster, logs, ends, due);

    // What has come back must do so after every later loss.
    sent.removeIf(one -> !one.isBack);
    for (Sent one : sent) {
      one.acknowledged = 0;
      if (one.transaction != null) {
        one.transaction.committed = 0;
      }
    }
    deletions.clear();
    starts.forEach((partition, start) -> deletions.add(new Mark(partition, start, 0)));
    mayBeDeleted.putAll(starts);
    commits.removeIf(commit -> commit.time > due);
    return new Loss(lost - record, lost - transaction, sent.size());
  }

  /** Each record was sent, and is at the offset that its producer was told. */
  private void checkRead(TopicPartition partition, List<ConsumerRecord<String, String>> log) {
    Map<Object, Sent> known = new HashMap<>();
    of(partition)
        .forEach(s -> known.put(s.record.value() == null ? s.offset : s.record.value(), s));
    for (ConsumerRecord<String, String> read : log) {
      String place = partition + " at " + read.offset();
      Sent one = known.get(read.value() == null ? (Object) read.offset() : read.value());
      if (one == null && read.value() == null) {
        // A tombstone that was not acknowledged.
        sent(new ProducerRecord<>(read.topic(), read.partition(), read.key(), null), null);
        one = sent.get(sent.size() - 1);
      }
      assertNotNull(one, place + " was never sent, or was lost before");
      assertTrue(!one.isBack && (one.offset < 0 || one.offset == read.offset()), place + " moved");
      one.offset = read.offset();
      one.isBack = true;
    }
  }

  private void checkCompacted(
      TopicPartition partition, List<ConsumerRecord<String, String>> log, long end) {
    TreeMap<Long, Sent> inOrder = new TreeMap<>();
    of(partition).forEach(one -> inOrder.put(one.offset, one));
    Map<String, String> expected = new TreeMap<>();
    for (Sent one : inOrder.subMap(0L, end).values()) {
      expected.compute(one.record.key(), (key, old) -> one.record.value());
    }
    Map<String, String> found = new TreeMap<>();
    log.forEach(read -> found.compute(read.key(), (key, old) -> read.value()));
    assertEquals(expected, found, partition::toString);
  }

  private void checkGroups(
      Cluster cluster,
      Map<TopicPartition, List<ConsumerRecord<String, String>>> logs,
      Map<TopicPartition, Long> ends,
      long due) {
    List<String> copied = new ArrayList<>();
    Load.partitions("copies").forEach(p -> logs.get(p).forEach(copy -> copied.add(copy.key())));
    Set<String> consumed = new HashSet<>();
    for (TopicPartition partition : Load.partitions("orders")) {
      long next = offset(cluster, Load.COPIER, partition);
      logs.get(partition).stream()
          .filter(order -> order.offset() < next)
          .forEach(order -> consumed.add(order.partition() + " " + order.offset()));
    }
    assertTrue(!consumed.isEmpty() && consumed.equals(new HashSet<>(copied)), "copies differ");
    assertEquals(consumed.size(), copied.size(), "an order was copied twice");
    for (TopicPartition partition : Load.partitions("events")) {
      long next = offset(cluster, Load.READER, partition);
      assertTrue(next >= latest(commits, partition, due), "the group went back in " + partition);
      assertTrue(next <= ends.get(partition), "the group is past the end of " + partition);
    }
  }

  private static long offset(Cluster cluster, String group, TopicPartition partition) {
    try (Consumer<String, String> consumer = Load.consumer(cluster.clientConfig(), group)) {
      var next = consumer.committed(Set.of(partition), Checks.TIMEOUT).get(partition);
      return next == null ? 0 : next.offset();
    }
  }

  private static long latest(List<Mark> marks, TopicPartition partition, long time) {
    return marks.stream()
        .filter(mark -> mark.partition.equals(partition) && mark.time <= time)
        .mapToLong(Mark::offset)
        .max()
        .orElse(0);
  }

  private List<Sent> of(TopicPartition partition) {
    return sent.stream().filter(one -> partitionOf(one).equals(partition)).toList();
  }

  private static TopicPartition partitionOf(Sent one) {
    return new TopicPartition(one.record.topic(), one.record.partition());
  }

  private static String place(Sent one) {
    return partitionOf(one) + " at " + one.offset + ", acknowledged at " + one.acknowledged;
  }
}
