package segue.kafka;

import static java.nio.file.StandardCopyOption.REPLACE_EXISTING;
import static org.apache.kafka.common.IsolationLevel.READ_UNCOMMITTED;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Set;
import java.util.function.ToDoubleFunction;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.common.TopicPartition;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** One consumer catches up on many cold partitions: from the S3 model, and from its folder. */
@Tag("bench")
final class PartitionsIT {
  private static final int PARTITIONS = 32;
  private static final int SEEDS = 3;

  /** Two segments, and the start of the active one. */
  private static final int PARTITION_MIB = 33;

  private final ModelledS3 s3 = new ModelledS3("partitions");
  private final Cluster cluster = new Cluster("partitions", 1, 1);
  private final Node broker = cluster.broker(1);

  /** {@code firstMs} is until every partition has given a record. The rest is for each GiB. */
  private record Pass(double firstMs, double mibPerSecond, double gets, List<Double> cpuMs) {}

  private record Run(Pass one, Pass many) {}

  PartitionsIT() throws IOException {
    broker.jvmOptions.addAll(List.of(ModelledS3.BROKER_JVM));
  }

  @Test
  void measureManyPartitions() throws Exception {
    Locale.setDefault(Locale.ROOT);
    Map<String, String> folder = Map.of("store", s3.bucket.toString());
    cluster.tiering(folder).start();
    Map<Topic, Long> warmUp = fill("warm-up", 16);
    Map<Topic, Long> one = fill("one", 1);
    Map<Topic, Long> many = fill("many", PARTITIONS);

    Path own = Files.copy(Host.JAR, Host.WORK.resolve("own.jar"));
    String other = System.getProperty("other.jar", "");
    Map<String, List<Run>> runs = new LinkedHashMap<>();
    for (int seed = 1; seed <= SEEDS; seed++) {
      for (String name : List.of("Folder", "Bucket", "Bucket, with the other jar")) {
        boolean isOther = name.contains("other");
        if (isOther && other.isEmpty()) {
          continue;
        }
        broker.kill();
        broker.emptyIndexCache();
        Files.copy(isOther ? Path.of(other) : own, Host.JAR, REPLACE_EXISTING);
        cluster.tiering(name.equals("Folder") ? folder : s3.settings("across")).start();
        s3.setModel("s3", seed);
        read(warmUp);
        runs.computeIfAbsent(name, key -> new ArrayList<>()).add(new Run(read(one), read(many)));
      }
    }
    cluster.close();
    Files.copy(own, Host.JAR, REPLACE_EXISTING);

    System.out.printf(
        "%n## %d cold partitions%n%nMedians of %d seeds.%n%n| From | First record of one, ms |"
            + " Of all, ms | MiB/s | GETs a GiB | CPU ms a GiB: %s |%n|---|%s%n",
        PARTITIONS,
        SEEDS,
        String.join(" | ", CpuProfile.PARTS),
        "--:|".repeat(4 + CpuProfile.PARTS.size()));
    runs.forEach(PartitionsIT::print);
  }

  private static void print(String name, List<Run> runs) {
    List<ToDoubleFunction<Run>> figures = new ArrayList<>();
    figures.add(run -> run.one().firstMs());
    figures.add(run -> run.many().firstMs());
    figures.add(run -> run.many().mibPerSecond());
    figures.add(run -> run.many().gets());
    for (String part : CpuProfile.PARTS) {
      figures.add(run -> run.many().cpuMs().get(CpuProfile.PARTS.indexOf(part)));
    }
    System.out.printf("| %s |", name);
    for (ToDoubleFunction<Run> figure : figures) {
      System.out.printf(" %.0f |", runs.stream().mapToDouble(figure).sorted().toArray()[SEEDS / 2]);
    }
    System.out.println();
  }

  /** Topics of one partition, each with the end of what is only in the bucket. */
  private Map<Topic, Long> fill(String name, int count) throws Exception {
    Map<Topic, Long> ends = new HashMap<>();
    for (int number = 0; number < count; number++) {
      ends.put(BenchIT.write(cluster, name + number, Topic.TIERED, PARTITION_MIB), 0L);
    }
    for (Topic topic : ends.keySet()) {
      ends.put(topic, topic.awaitTiered());
    }
    return ends;
  }

  /** The clock starts once the consumer is connected. */
  private Pass read(Map<Topic, Long> ends) throws Exception {
    Map<TopicPartition, Long> left = new HashMap<>();
    ends.forEach((topic, end) -> left.put(topic.partition, end));
    Set<TopicPartition> silent = new HashSet<>(left.keySet());
    Topic any = ends.keySet().iterator().next();
    try (Consumer<byte[], byte[]> consumer = any.consumer(READ_UNCOMMITTED, 0)) {
      consumer.assign(List.copyOf(silent));
      consumer.endOffsets(silent);
      silent.forEach(partition -> consumer.seek(partition, 0));
      CpuProfile profile = new CpuProfile(broker.pid(), s3.pid());
      long gets = s3.gets();
      long began = System.nanoTime();
      long first = 0;
      double gib = 0;
      while (!left.isEmpty()) {
        Checks.inTime(began, "records");
        ConsumerRecords<byte[], byte[]> records = consumer.poll(Duration.ofSeconds(1));
        gib += (double) records.count() * BenchIT.RECORD_BYTES / (1 << 30);
        first = silent.removeAll(records.partitions()) ? System.nanoTime() : first;
        for (TopicPartition partition : records.partitions()) {
          if (consumer.position(partition) >= left.get(partition)) {
            consumer.pause(List.of(partition));
            left.remove(partition);
          }
        }
      }
      double seconds = (System.nanoTime() - began) / 1e9;
      double all = gib;
      List<Double> cpuMs = profile.millis().stream().map(millis -> millis / all).toList();
      return new Pass((first - began) / 1e6, 1024 * gib / seconds, (s3.gets() - gets) / gib, cpuMs);
    }
  }
}
