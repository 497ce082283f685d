package segue.kafka;

import static org.apache.kafka.common.IsolationLevel.READ_UNCOMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/**
 * Times Kafka's consumer as it catches up from the remote tier.
 *
 * <p>A remote fetch never spans segments, so the wait at a border is the time from the poll that
 * ends one segment to the poll that starts the next.
 */
@Tag("bench")
final class BenchIT {
  private static final int MIB = 1 << 20;
  private static final int SEGMENT_BYTES = 16 * MIB;
  static final int RECORD_BYTES = 1024;

  /** Four times the plugin's default memory, so that no pass is served from the last one. */
  private static final int LOG_MIB = 1024;

  /** Read after each start, so that what is timed is not the JVM compiling. */
  private static final int WARM_UP_MIB = 256;

  private static final int REPLAYS = 5;

  /** The model's link, in MiB/s. */
  private static final double LINK = 600;

  /** An eighth of the plugin's memory, and under 1% of what is read after the first replay. */
  private static final int FLAT_MIB = 32;

  private final ModelledS3 model = new ModelledS3("bench");
  private final Path bucket = model.bucket;
  private final Cluster cluster = new Cluster("broker", 1, 1);
  private final Node broker = cluster.broker(1);

  /** A topic that is remote below {@code end}, and the offsets at which its segments start. */
  private record Log(Topic topic, long end, Set<Long> starts) {}

  private record Pass(double mibPerSecond, List<Double> borderMs, List<Double> insideMs) {}

  BenchIT() throws IOException {
    broker.jvmOptions.addAll(List.of(ModelledS3.BROKER_JVM));
  }

  @Test
  void measureOnePartition() throws Exception {
    Locale.setDefault(Locale.ROOT);
    String seed = System.getProperty("seed");
    start("off");
    Log warmUp = fill("warm-up", WARM_UP_MIB);
    Log log = fill("measured", LOG_MIB);

    System.out.printf(
        "## Through a Kafka broker%n%nOne consumer reads %d MiB in %d MiB segments from the S3"
            + " model, seed %s.%n%n",
        LOG_MIB, SEGMENT_BYTES / MIB, seed);
    System.out.println(
        "| Mode | Borders | Border p50, ms | Border p90, ms | Other fetches p50, ms | MiB/s |");
    System.out.println("|---|--:|--:|--:|--:|--:|");
    Pass within = measure("within", seed, warmUp, log);
    Pass across = measure("across", seed, warmUp, log);

    System.out.printf("%n| GiB replayed | Broker's resident MiB | MiB/s |%n|---|--:|--:|%n");
    List<Double> resident = new ArrayList<>();
    for (int replay = 1; replay <= REPLAYS; replay++) {
      double rate = read(log).mibPerSecond();
      double mib = (double) broker.residentBytes() / MIB;
      resident.add(mib);
      System.out.printf("| %d | %.0f | %.0f |%n", replay * LOG_MIB / 1024, mib, rate);
    }

    System.out.printf(
        "%n| Partitions | From | MiB/s | Cores busy | CPU ms a MiB: %s |%n|---|---|--:|--:|%s%n",
        String.join(" | ", CpuProfile.PARTS), "--:|".repeat(CpuProfile.PARTS.size()));
    double one = compareWithDisk(1, seed);
    cluster.close();

    double shorter = quantile(within.borderMs(), 0.5) / quantile(across.borderMs(), 0.5);
    double faster = across.mibPerSecond() / within.mibPerSecond();
    double growth = Collections.max(resident) - resident.get(0);
    System.out.printf("%n| Target | Measured | Required | Verdict |%n|---|--:|--:|--:|%n");
    target("Median border wait, within / across", shorter, "at least 5", shorter >= 5);
    target("Throughput, across / within", faster, "at least 1.5", faster >= 1.5);
    target("1 partition: % of the disk's or the link's rate", one, "at least 80", one >= 80);
    target(
        "Resident MiB gained after the first GiB",
        growth,
        "at most " + FLAT_MIB,
        growth <= FLAT_MIB);
  }

  private void start(String mode) throws Exception {
    cluster.tiering(model.settings(mode)).start();
  }

  static Topic write(Cluster cluster, String name, Map<String, String> settings, int mib)
      throws Exception {
    Topic topic = new Topic(cluster, name, settings, SEGMENT_BYTES, List.of(List.of(1)));
    byte[] value = new byte[RECORD_BYTES];
    new Random(0).nextBytes(value);
    try (Producer<byte[], byte[]> producer = topic.producer(Map.of("batch.size", "65536"))) {
      for (int i = 0; i < mib * (MIB / RECORD_BYTES); i++) {
        producer.send(new ProducerRecord<>(name, value));
      }
    }
    return topic;
  }

  /**
   * Reads the same closed segments from the broker's disk, and again once they are only in the
   * bucket. Returns the second rate as a percentage of the first, or of the link if that is less.
   */
  private double compareWithDisk(int partitions, String seed) throws Exception {
    Map<Topic, Long> ends = new HashMap<>();
    for (int number = 0; number < partitions; number++) {
      Topic topic = write(cluster, partitions + "-" + number, Map.of(), LOG_MIB / partitions);
      List<Path> files = Host.files(topic.folder(1), ".log");
      ends.put(topic, Host.baseOffset(files.get(files.size() - 1)));
    }
    double disk = medianRate(ends, "disk");
    model.setModel("instant", seed);
    for (Topic topic : ends.keySet()) {
      topic.set("remote.storage.enable", "true");
      topic.set("local.retention.bytes", "1");
    }
    for (Topic topic : ends.keySet()) {
      topic.awaitTiered();
    }
    model.setModel("s3", seed);
    double bucket = medianRate(ends, "bucket");
    return 100 * bucket / Math.min(disk, LINK);
  }

  private double medianRate(Map<Topic, Long> ends, String source) throws Exception {
    CpuProfile profile = new CpuProfile(broker.pid(), model.pid());
    double rate = quantile(List.of(rate(ends), rate(ends), rate(ends)), 0.5);
    double mib = 3.0 * RECORD_BYTES * ends.values().stream().mapToLong(end -> end).sum() / MIB;
    List<Double> costs = profile.millis().stream().map(millis -> millis / mib).toList();
    double cores = rate * costs.stream().mapToDouble(cost -> cost).sum() / 1000;
    System.out.printf("| %d | %s | %.0f | %.2f |", ends.size(), source, rate, cores);
    costs.forEach(cost -> System.out.printf(" %.2f |", cost));
    System.out.println();
    return rate;
  }

  /** One consumer's MiB/s, from its first records until each partition has reached its end. */
  private static double rate(Map<Topic, Long> ends) throws Exception {
    Map<TopicPartition, Long> left = new HashMap<>();
    ends.forEach((topic, end) -> left.put(topic.partition, end));
    Topic any = ends.keySet().iterator().next();
    long bytes = 0;
    long first = 0;
    long last = System.nanoTime();
    try (Consumer<byte[], byte[]> consumer = any.consumer(READ_UNCOMMITTED, 0)) {
      consumer.assign(List.copyOf(left.keySet()));
      left.keySet().forEach(partition -> consumer.seek(partition, 0));
      while (!left.isEmpty()) {
        ConsumerRecords<byte[], byte[]> records = consumer.poll(Duration.ofSeconds(1));
        if (records.isEmpty()) {
          Checks.inTime(last, "records");
          continue;
        }
        last = System.nanoTime();
        bytes += first == 0 ? 0 : (long) records.count() * RECORD_BYTES;
        first = first == 0 ? last : first;
        for (TopicPartition partition : records.partitions()) {
          if (consumer.position(partition) >= left.get(partition)) {
            consumer.pause(List.of(partition));
            left.remove(partition);
          }
        }
      }
    }
    return 1e9 * bytes / MIB / (last - first);
  }

  private Log fill(String name, int mib) throws Exception {
    Topic topic = write(cluster, name, Topic.TIERED, mib);
    long end = topic.awaitTiered();
    assertTrue(end * RECORD_BYTES >= (long) mib * MIB - SEGMENT_BYTES, "records were lost");
    try (Stream<Path> files = Files.walk(bucket)) {
      Set<Long> starts =
          files
              .filter(
                  file -> bucket.relativize(file).toString().matches(name + "-.*\\.rsm-manifest"))
              .map(Host::baseOffset)
              .collect(Collectors.toSet());
      return new Log(topic, end, starts);
    }
  }

  private Pass measure(String mode, String seed, Log warmUp, Log log) throws Exception {
    broker.stop();
    broker.emptyIndexCache();
    start(mode);
    model.setModel("s3", seed);
    read(warmUp);
    model.setModel("s3", seed);
    Pass pass = read(log);
    assertEquals(log.starts().size() - 1, pass.borderMs().size());
    System.out.printf(
        "| %s | %d | %.1f | %.1f | %.1f | %.0f |%n",
        mode,
        pass.borderMs().size(),
        quantile(pass.borderMs(), 0.5),
        quantile(pass.borderMs(), 0.9),
        quantile(pass.insideMs(), 0.5),
        pass.mibPerSecond());
    return pass;
  }

  /** The clock starts at the first records, and so leaves out the consumer's own start. */
  private static Pass read(Log log) throws Exception {
    List<Double> borderMs = new ArrayList<>();
    List<Double> insideMs = new ArrayList<>();
    long next = 0;
    long bytes = 0;
    double totalMs = 0;
    long last = System.nanoTime();
    try (Consumer<byte[], byte[]> consumer = log.topic().consumer(READ_UNCOMMITTED, 0)) {
      while (next < log.end()) {
        List<ConsumerRecord<byte[], byte[]>> records =
            consumer.poll(Duration.ofSeconds(1)).records(log.topic().partition);
        long now = System.nanoTime();
        if (records.isEmpty()) {
          Checks.inTime(last, "records");
          continue;
        }
        assertEquals(next, records.get(0).offset());
        if (next > 0) {
          double waitedMs = (now - last) / 1e6;
          (log.starts().contains(next) ? borderMs : insideMs).add(waitedMs);
          totalMs += waitedMs;
          bytes += (long) records.size() * RECORD_BYTES;
        }
        next += records.size();
        last = now;
      }
    }
    return new Pass(1000.0 * bytes / MIB / totalMs, borderMs, insideMs);
  }

  private static double quantile(List<Double> values, double share) {
    return values.stream().sorted().toList().get((int) (share * values.size()));
  }

  private static void target(String what, double measured, String required, boolean met) {
    System.out.printf(
        "| %s | %.1f | %s | %s |%n", what, measured, required, met ? "met" : "MISSED");
  }
}
