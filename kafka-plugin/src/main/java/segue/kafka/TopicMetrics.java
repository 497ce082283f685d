package segue.kafka;

import java.time.Duration;
import java.util.Comparator;
import java.util.EnumMap;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.DoubleAdder;
import segue.kafka.Bean.Reading;

/**
 * Counts Kafka's calls, for each topic and for all. The MBeans are of {@code type=TopicMetrics}.
 *
 * <p>Topics beyond the limit are counted together. A plugin is not told that a topic is gone, so
 * one that has been idle for long gives up its place when another needs it.
 */
final class TopicMetrics {
  static final int DEFAULT_LIMIT = 100;

  /** No topic can have this name. */
  private static final String OTHER = "(other)";

  /** Longer than most topics take to fill a segment, so that places seldom change hands. */
  private static final Duration IDLE = Duration.ofHours(6);

  private static final Map<String, TopicMetrics> TOPICS = new ConcurrentHashMap<>();
  private static final TopicMetrics ALL = new TopicMetrics("");
  private static final TopicMetrics OTHERS = new TopicMetrics(",topic=" + OTHER);
  private static volatile int limit = DEFAULT_LIMIT;

  enum Metric {
    FETCH_REQUESTS("FetchRequests", "Fetches of data and of indexes."),
    FETCH_BYTES("FetchBytes", "Bytes of data that Kafka read."),
    FETCH_SECONDS("FetchSeconds", "Time that Kafka's threads spent in fetches and reads."),
    FETCH_ERRORS("FetchErrors", "Fetches and reads that failed."),
    COPY_REQUESTS("CopyRequests", "Segments that Kafka asked to copy."),
    COPY_BYTES("CopyBytes", "Bytes of the segments that were copied, before compression."),
    COPY_ERRORS("CopyErrors", "Copies that failed or were refused."),
    DELETE_REQUESTS("DeleteRequests", "Segments that Kafka asked to delete."),
    DELETE_ERRORS("DeleteErrors", "Deletes that failed or were refused.");

    private final String label;
    private final String meaning;

    Metric(String label, String meaning) {
      this.label = label;
      this.meaning = meaning;
    }
  }

  private final String tag;
  private final Map<Metric, DoubleAdder> sums = new EnumMap<>(Metric.class);
  private volatile long usedNanos = System.nanoTime();

  private TopicMetrics(String tag) {
    this.tag = tag;
    for (Metric metric : Metric.values()) {
      sums.put(metric, new DoubleAdder());
    }
  }

  static void register() {
    ALL.publish();
    OTHERS.publish();
  }

  static void setLimit(int topics) {
    limit = topics;
  }

  static TopicMetrics of(String topic) {
    return of(topic, System.nanoTime());
  }

  static TopicMetrics of(String topic, long nowNanos) {
    TopicMetrics metrics = TOPICS.get(topic);
    if (metrics == null) {
      metrics = admit(topic, nowNanos);
    }
    metrics.usedNanos = nowNanos;
    return metrics;
  }

  void add(Metric metric, double amount) {
    sums.get(metric).add(amount);
    ALL.sums.get(metric).add(amount);
  }

  /** Adds the time since {@code startNanos} to that of the fetches. */
  void addFetchTime(long startNanos) {
    add(Metric.FETCH_SECONDS, (System.nanoTime() - startNanos) / 1e9);
  }

  private static synchronized TopicMetrics admit(String topic, long nowNanos) {
    if (!TOPICS.containsKey(topic) && TOPICS.size() >= limit) {
      TOPICS.entrySet().stream()
          .max(Comparator.comparingLong(entry -> nowNanos - entry.getValue().usedNanos))
          .filter(idlest -> nowNanos - idlest.getValue().usedNanos > IDLE.toNanos())
          .ifPresent(idlest -> TOPICS.remove(idlest.getKey()).withdraw());
      if (TOPICS.size() >= limit) {
        return OTHERS;
      }
    }
    return TOPICS.computeIfAbsent(topic, name -> new TopicMetrics(",topic=" + name).publish());
  }

  private TopicMetrics publish() {
    sums.forEach(
        (metric, sum) ->
            Bean.register(
                name(metric), () -> Map.of("Count", new Reading(sum.sum(), metric.meaning))));
    return this;
  }

  private void withdraw() {
    sums.keySet().forEach(metric -> Bean.unregister(name(metric)));
  }

  private String name(Metric metric) {
    return "type=TopicMetrics,name=" + metric.label + tag;
  }
}
