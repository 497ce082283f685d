package segue.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static segue.kafka.Checks.assertContains;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Random;
import java.util.stream.Collectors;
import java.util.stream.LongStream;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ListTopicsOptions;
import org.apache.kafka.clients.admin.NewPartitionReassignment;
import org.apache.kafka.common.ElectionType;
import org.apache.kafka.common.TopicPartition;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/**
 * A cluster under load is lost with all its disks, and restored. The restored one then takes the
 * next seed's load, and is lost in turn.
 */
@Tag("drill")
final class DrillIT {
  private static final int LOSSES_A_BUCKET = 5;

  private static final String SETTINGS =
      """
      offsets.topic.num.partitions=3
      transaction.state.log.num.partitions=3
      log.cleaner.backoff.ms=500
      broker.session.timeout.ms=6000
      """;

  @TestFactory
  Stream<DynamicTest> allThatWasAcknowledgedComesBack() {
    long first = Long.parseLong(System.getenv().getOrDefault("SEGUE_SEED", "0"));
    long end = first + Long.parseLong(System.getenv().getOrDefault("SEGUE_SEEDS", "2"));
    return LongStream.iterate(first, seed -> seed < end, seed -> seed + LOSSES_A_BUCKET)
        .mapToObj(
            seed ->
                DynamicTest.dynamicTest(
                    "from seed " + seed, () -> drill(seed, Math.min(end, seed + LOSSES_A_BUCKET))));
  }

  private static void drill(long first, long end) throws Exception {
    Path store = Host.WORK.resolve("drill-store-" + first);
    Ledger ledger = new Ledger();
    Cluster cluster = new Cluster("drill-" + first, 3, 3).set(SETTINGS);
    try {
      // With so short a window, packs are merged and deleted within the drill.
      cluster.tiering(Map.of("store", "" + store, "backup", "true", "backup.window", "30s"));
      // Every other bucket begins with the transactions of Kafka 3.
      if (cluster.kafka.isAtLeast("4")) {
        cluster.format("--feature", "transaction.version=" + (2 - first % 2));
      }
      Load.createTopics(cluster.start());
      for (long seed = first; seed < end; seed++) {
        Random random = new Random(Long.hashCode(seed) * 0x9E3779B97F4A7C15L);
        String trouble;
        long lost;
        Load load = new Load(cluster, ledger, seed);
        try (load) {
          Thread.sleep(12_000);
          trouble = changeLeaders(cluster, random);
          Thread.sleep(3_000 + random.nextInt(10_000));
          lost = cluster.destroy();
        }
        int brokers = seed == 0 ? 3 : 2 + random.nextInt(3);
        cluster = new Cluster(Kafka.RESTORED, "drill-after-" + seed, brokers, 1);
        cluster.set(SETTINGS).installPlugin();
        String report = seed == 0 ? followManual(cluster, store) : restore(cluster, store, seed);
        assertContains(report, "rsm.config.backup=true");
        Ledger.Loss loss = ledger.check(cluster.set(settingsIn(report)).start(), lost);
        System.out.printf("seed %d: %s, onto %d brokers: %s%n", seed, trouble, brokers, loss);
      }
      Host.segue("verify", store).orFail();
    } finally {
      cluster.close();
    }
  }

  /** The lines that a restore prints for {@code server.properties}. */
  static String settingsIn(String report) {
    return report.substring(report.indexOf("these settings:") + "these settings:".length());
  }

  private static String restore(Cluster cluster, Path store, long seed) throws Exception {
    List<Object> command = new ArrayList<>(List.of("restore", store, "--take-over"));
    (seed % 2 == 1 ? cluster.formatDynamic() : cluster.format())
        .nodes.forEach(node -> command.add("--log-dir=" + node.data()));
    return Host.segue(command.toArray()).orFail();
  }

  /** Runs the first commands of the manual on each node, with this test's paths. */
  private static String followManual(Cluster cluster, Path store) throws Exception {
    String commands = Files.readString(Path.of("docs/restore.md")).split("```(sh)?")[1];
    String storageTool =
        String.join(" ", cluster.kafka.command(List.of(), "kafka.tools.StorageTool"));
    List<String> reports = new ArrayList<>();
    for (Node node : cluster.nodes) {
      String script =
          commands
              .replace("kafka-storage.sh", storageTool)
              .replace("segue restore", Host.SEGUE + " restore")
              .replace("server.properties", node.writeSettings())
              .replace("s3://archive/kafka", store.toString())
              .replace("/var/lib/kafka", node.data().toString());
      String out =
          Host.run(Map.of("CLUSTER_ID", cluster.id), List.of("sh", "-ec", script)).orFail();
      reports.add(out.substring(out.indexOf("PARTITION ")));
      assertEquals(reports.get(0), reports.get(reports.size() - 1));
    }
    return reports.get(0);
  }

  private static String changeLeaders(Cluster cluster, Random random) throws Exception {
    Node broker = cluster.broker(2 + random.nextInt(cluster.brokers().size() - 1));
    switch (random.nextInt(4)) {
      case 0:
        broker.stop();
        return "a broker stopped";
      case 1:
        broker.kill();
        broker.start();
        return "a broker killed and started";
      default:
        reassign(cluster, random);
        return "a reassignment";
    }
  }

  private static void reassign(Cluster cluster, Random random) throws Exception {
    Map<TopicPartition, Optional<NewPartitionReassignment>> moves = new HashMap<>();
    List<Integer> ids =
        cluster.brokers().stream().map(node -> node.id).collect(Collectors.toList());
    List<String> topics = new ArrayList<>(Load.TOPICS.keySet());
    topics.addAll(List.of("__consumer_offsets", "__transaction_state"));
    Collections.sort(topics);
    for (String topic : topics) {
      for (TopicPartition partition : Load.partitions(topic)) {
        Collections.shuffle(ids, random);
        moves.put(
            partition, Optional.of(new NewPartitionReassignment(List.copyOf(ids.subList(0, 2)))));
      }
    }
    try (Admin admin = cluster.admin()) {
      Checks.await(
          "the coordinators' topics",
          () ->
              admin
                  .listTopics(new ListTopicsOptions().listInternal(true))
                  .names()
                  .get()
                  .containsAll(topics));
      admin.alterPartitionReassignments(moves).all().get();
      admin.electLeaders(ElectionType.PREFERRED, moves.keySet()).partitions().get();
    }
  }
}
