package segue.kafka;

import static org.apache.kafka.common.IsolationLevel.READ_UNCOMMITTED;
import static segue.kafka.Checks.await;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.locks.LockSupport;
import java.util.function.ToDoubleFunction;
import java.util.stream.IntStream;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** What a backup costs a producer, and how long a restore takes. */
@Tag("bench")
final class BackupBenchIT {
  private static final int MIB = 1 << 20;
  private static final int ROUNDS = 3;
  private static final int PACED_MIB_PER_SECOND = 5;
  private static final int UNTIERED_MIB = 1024;
  private static final int TIERED_MIB = 128;

  private record Run(double p99, double mibPerSecond, double residentMib, double segueCores) {}

  @Test
  void measureProducers() throws Exception {
    Locale.setDefault(Locale.ROOT);
    System.out.printf(
        "%n## A producer%n%nMedians of %d starts.%n%n| Partitions | Backup | p99 at %d MiB/s, ms |"
            + " segue's cores then | Resident MiB then | MiB/s with no limit"
            + " |%n|---|---|--:|--:|--:|--:|%n",
        ROUNDS, PACED_MIB_PER_SECOND);
    for (int partitions : List.of(100, 1000)) {
      Map<Boolean, List<Run>> runs = Map.of(false, new ArrayList<>(), true, new ArrayList<>());
      for (int round = 0; round < 2 * ROUNDS; round++) {
        boolean backup = round % 2 == 1;
        runs.get(backup).add(run("producer-" + partitions + "-" + round, partitions, backup));
      }
      for (boolean backup : List.of(false, true)) {
        List<Run> own = runs.get(backup);
        System.out.printf(
            "| %d | %s | %.1f | %.3f | %.0f | %.0f |%n",
            partitions,
            backup ? "on" : "off",
            median(own, Run::p99),
            median(own, Run::segueCores),
            median(own, Run::residentMib),
            median(own, Run::mibPerSecond));
      }
    }
  }

  @Test
  void measureRestores() throws Exception {
    Locale.setDefault(Locale.ROOT);
    ModelledS3 s3 = new ModelledS3("restore");
    System.out.printf(
        "%n## A restore of %d untiered MiB%n%nMedians of %d.%n%n| Tiered MiB | Link, MiB/s |"
            + " Seconds | %% of the link |%n|---|--:|--:|--:|%n",
        UNTIERED_MIB, ROUNDS);
    try (Cluster cluster = cluster("restore", s3, true).start()) {
      for (int topic = 0; topic < 8; topic++) {
        BenchIT.write(cluster, "plain" + topic, Map.of(), UNTIERED_MIB / 8);
      }
      int tiered = 0;
      for (int more : List.of(TIERED_MIB, 9 * TIERED_MIB)) {
        s3.setModel("instant", 0);
        BenchIT.write(cluster.start(), "tiered" + more, Topic.TIERED, more).awaitTiered();
        tiered += more;
        long now = System.currentTimeMillis();
        await("the backup", () -> completeTo(s3) > now);
        cluster.broker(1).kill();
        for (int link : List.of(100, 600)) {
          s3.setLink(link);
          List<Double> seconds = new ArrayList<>();
          while (seconds.size() < ROUNDS) {
            seconds.add(restore(s3, "restore-" + tiered + "-" + link + "-" + seconds.size()));
          }
          double median = median(seconds, value -> value);
          System.out.printf(
              "| %d | %d | %.1f | %.0f |%n",
              tiered, link, median, 100 * UNTIERED_MIB / median / link);
        }
      }
      cluster.destroy();
    }
    Host.delete(s3.bucket);
  }

  private static Cluster cluster(String name, ModelledS3 s3, boolean backup) throws Exception {
    Map<String, String> plugin = new HashMap<>(s3.settings("across"));
    plugin.put("backup", "" + backup);
    Cluster cluster = Cluster.single(name, plugin);
    cluster.broker(1).jvmOptions.addAll(List.of(ModelledS3.BROKER_JVM));
    return cluster;
  }

  private static Run run(String name, int partitions, boolean backup) throws Exception {
    ModelledS3 s3 = new ModelledS3(name);
    s3.setModel("s3", 1);
    Cluster cluster = cluster(name, s3, backup).set("log.retention.check.interval.ms=300000");
    try {
      List<List<Integer>> replicas = Collections.nCopies(partitions, List.of(1));
      Topic topic = new Topic(cluster.start(), "load", Map.of(), 1024 * MIB, replicas);
      try (var consumer = topic.consumer(READ_UNCOMMITTED, 0)) {
        // A producer that is ahead of the leaders can lose its sequence, and retry for minutes.
        consumer.endOffsets(
            IntStream.range(0, partitions).mapToObj(n -> new TopicPartition("load", n)).toList());
      }
      try (Producer<byte[], byte[]> producer = topic.producer(Map.of())) {
        send(producer, partitions, 6, 4 * PACED_MIB_PER_SECOND);
        CpuProfile profile = new CpuProfile(cluster.broker(1).pid(), s3.pid());
        List<Double> waits = send(producer, partitions, 8, PACED_MIB_PER_SECOND);
        double cores = profile.millis().get(CpuProfile.PARTS.indexOf("segue's threads")) / 8000;
        double resident = (double) cluster.broker(1).residentBytes() / MIB;
        long began = System.nanoTime();
        double records = send(producer, partitions, 4, Double.POSITIVE_INFINITY).size();
        double rate = records * BenchIT.RECORD_BYTES / MIB / ((System.nanoTime() - began) / 1e9);
        return new Run(waits.get(waits.size() * 99 / 100), rate, resident, cores);
      }
    } finally {
      cluster.destroy();
      Host.delete(s3.bucket);
    }
  }

  /** Returns the milliseconds until each record was acknowledged, in order. */
  private static List<Double> send(
      Producer<byte[], byte[]> producer, int partitions, int seconds, double mibPerSecond) {
    byte[] value = new byte[BenchIT.RECORD_BYTES];
    new Random(0).nextBytes(value);
    List<Double> waits = Collections.synchronizedList(new ArrayList<>());
    double gap = 1e9 * value.length / MIB / mibPerSecond;
    long began = System.nanoTime();
    for (long count = 0; System.nanoTime() - began < seconds * 1e9; count++) {
      LockSupport.parkNanos(began + (long) (count * gap) - System.nanoTime());
      long sent = System.nanoTime();
      producer.send(
          new ProducerRecord<>("load", (int) (count / 8 % partitions), null, value),
          (stored, failure) -> waits.add((System.nanoTime() - sent) / 1e6));
    }
    producer.flush();
    return waits.stream().sorted().toList();
  }

  private static long completeTo(ModelledS3 s3) throws Exception {
    return new ObjectMapper()
        .readTree(segue(s3, "status", "--json"))
        .at("/backups/0/brokers/0/complete_to")
        .asLong();
  }

  /** Returns the seconds that it took. */
  private static double restore(ModelledS3 s3, String name) throws Exception {
    Cluster cluster = new Cluster(name, 1, 1).format();
    long began = System.nanoTime();
    segue(s3, "restore", "--read-only", "--log-dir=" + cluster.broker(1).data());
    double seconds = (System.nanoTime() - began) / 1e9;
    cluster.destroy();
    return seconds;
  }

  private static String segue(ModelledS3 s3, String command, String... flags) throws Exception {
    Map<String, String> settings = s3.settings("across");
    List<Object> arguments = new ArrayList<>(List.of(command, settings.get("store")));
    arguments.addAll(List.of("-o", "endpoint=" + settings.get("s3.endpoint")));
    arguments.addAll(List.of(flags));
    return Host.segue(arguments.toArray()).orFail();
  }

  private static <T> double median(List<T> all, ToDoubleFunction<T> figure) {
    return all.stream().mapToDouble(figure).sorted().toArray()[all.size() / 2];
  }
}
