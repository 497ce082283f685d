package segue.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.apache.kafka.common.IsolationLevel.READ_COMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static segue.kafka.Checks.assertContains;
import static segue.kafka.Checks.await;

import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.LongStream;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.compress.Compression;
import org.apache.kafka.common.record.MemoryRecords;
import org.apache.kafka.common.record.SimpleRecord;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Clusters that are destroyed, and new ones that {@code segue restore} prepares. */
final class RestoreIT {
  private static final Duration DRILL = Duration.ofMinutes(10);

  @Test
  @Tag("restore")
  void oneBrokerComesBackTwiceFromAnEncryptedBucket() throws Exception {
    Path store = Host.WORK.resolve("one-store");
    KeyFiles keys = KeyFiles.generate("main");
    Map<String, String> plugin = new HashMap<>(keys.settings());
    plugin.putAll(Map.of("store", "" + store, "compression.enabled", "true"));
    plugin.putAll(Map.of("encryption.enabled", "true", "encryption.key.pair.id", "main"));
    String key = "--key=main=" + plugin.get("encryption.key.pairs.main.private.key.file");
    LostCluster lost = lose(Cluster.single("one", plugin), store);
    for (String name : List.of("one-restored", "one-restored-again")) {
      try (Cluster cluster = Cluster.single(name, plugin).format()) {
        lost.restore("--log-dir", cluster.broker(1).data(), key);
        lost.checkServedBy(cluster.start());
        // A clean stop rewrites every checkpoint that the restore made.
        cluster.broker(1).stop();
        lost.checkServedBy(cluster.start());
        if (name.equals("one-restored")) {
          lost.finish(cluster);
        }
        lost.destroy(cluster);
      }
    }
    Host.segue("verify", store, key).orFail();
  }

  @Test
  @Tag("restore")
  void threeNodesAreRestoredOneByOneAndOutliveAKill() throws Exception {
    Path store = Host.WORK.resolve("three-store");
    LostCluster lost = lose(three("three", store), store);
    try (Cluster cluster = three("three-restored", store).format()) {
      String report = lost.restore("--log-dir", cluster.broker(1).data(), "--brokers=1,2,3");
      assertEquals(report, lost.restore("--log-dir", cluster.broker(2).data(), "--brokers=1,2,3"));
      assertEquals(report, lost.restore("--log-dir", cluster.broker(3).data(), "--brokers=1,2,3"));
      // Followers that start before their leader must not leave it unelected.
      cluster.broker(1).launch();
      cluster.broker(2).start();
      lost.checkServedBy(cluster.start());
      lost.awaitInSync(1, 2, 3);
      cluster.broker(2).kill();
      lost.awaitInSync(1, 3);
      lost.checkServedBy(cluster);
      lost.destroy(cluster);
    }
    try (Cluster cluster = three("three-restored-again", store).format()) {
      Stream<Object> folders = cluster.nodes.stream().map(node -> "--log-dir=" + node.data());
      lost.restore(folders.toArray());
      lost.checkServedBy(cluster.start());
    }
  }

  @Test
  @Tag("restore")
  void halfARestoreCannotStartAndAReadOnlyOneAddsNothing() throws Exception {
    Path store = Host.WORK.resolve("half-store");
    Map<String, String> plugin = Map.of("store", store.toString());
    LostCluster lost = lose(Cluster.single("half", plugin), store);
    try (Cluster cluster = new Cluster("half-restored", 2, 0).tiering(plugin).format()) {
      Node first = cluster.broker(1);
      Node controller = cluster.nodes.get(2);
      Object[] flags = {"--log-dir=" + first.data(), "--brokers=1,2", "--read-only"};
      Path obstacle = Files.createFile(first.data().resolve("__remote_log_metadata-0"));
      assertEquals(1, Host.segue("restore", store, flags[0], flags[1], flags[2]).status());
      assertContains(first.failToStart(), "Stored node id " + Integer.MAX_VALUE);
      Files.delete(obstacle);
      assertContains(lost.restore(flags), "rsm.config.read.only=true");
      lost.restore("--metadata-log-dir", controller.data(), flags[1], flags[2]);

      // The second broker was left out.
      controller.start();
      Node second = cluster.broker(2);
      second.launch();
      await("a refusal", () -> second.log().contains("INCONSISTENT_CLUSTER_ID"));
      second.kill();
      Object[] again = {"restore", store, "--log-dir=" + second.data(), flags[1]};
      assertContains(Host.segue(again).err(), "has been started");
      Host.delete(second.data());
      cluster.format();
      lost.restore("--log-dir=" + second.data(), flags[1], flags[2]);

      lost.checkServedBy(cluster.start());
      lost.append();
      lost.checkServedBy(cluster);
      assertFalse(lost.hasNewObjects());
    }
  }

  @Test
  @Tag("restore")
  void anUploadedLogIsServedWithoutItsDeadTailAndOverItsHoles() throws Exception {
    Path store = Host.WORK.resolve("forked-store");
    upload(store, 0, "0\n1\n0 0\n", 0, 20);
    upload(store, 1, "0\n2\n0 0\n1 10\n", 10, 30, 40, 50, 60);
    try (Stream<Path> files = Files.walk(store)) {
      for (Path file : files.filter(f -> f.toString().matches(".*/0+[35]0-.*manifest")).toList()) {
        Files.delete(file);
      }
    }
    try (Cluster cluster = Cluster.single("forked", Map.of("store", "" + store)).format()) {
      String folder = "--log-dir=" + cluster.broker(1).data();
      assertEquals(1, Host.segue("restore", store, folder).status());
      Host.segue("restore", store, folder, "--accept-holes", "--metadata-partitions=1").orFail();
      Topic topic = new Topic(cluster.start(), new TopicPartition("forked", 0));
      List<String> read = new ArrayList<>();
      try (Consumer<byte[], byte[]> consumer = topic.consumer(READ_COMMITTED, 0)) {
        await(
            "the end",
            () -> {
              consumer
                  .poll(Duration.ofMillis(100))
                  .forEach(r -> read.add(new String(r.value(), UTF_8)));
              return consumer.position(topic.partition) == 60;
            });
      }
      LongStream kept = LongStream.concat(LongStream.range(0, 30), LongStream.range(40, 50));
      assertIterableEquals(kept.mapToObj(o -> o + " of " + (o < 10 ? 0 : 1)).toList(), read);
    }
  }

  @Test
  @Tag("soak")
  void tenMinutesOfRunningChangeNoObject() throws Exception {
    List<LostCluster> lost = new ArrayList<>();
    List<Cluster> running = new ArrayList<>();
    try {
      for (String name : List.of("writing", "reading")) {
        Path store = Host.WORK.resolve(name + "-store");
        Map<String, String> plugin = Map.of("store", store.toString());
        LostCluster old = lose(Cluster.single(name, plugin), store);
        // With Kafka's own default, so that its partitioner must agree with the restore's.
        Cluster cluster = Cluster.single(name + "-restored", plugin).format();
        cluster.set("rlmm.config.remote.log.metadata.topic.num.partitions=50");
        String mode = name.equals("reading") ? "--read-only" : "--quiet";
        old.restore("--log-dir", cluster.broker(1).data(), "--metadata-partitions=50", mode);
        running.add(cluster);
        old.checkServedBy(cluster.start());
        old.append();
        lost.add(old);
      }
      Thread.sleep(DRILL.toMillis());
      lost.get(0).checkServedBy(running.get(0));
      lost.get(1).checkServedBy(running.get(1));
      assertTrue(lost.get(0).hasNewObjects());
      assertFalse(lost.get(1).hasNewObjects());
    } finally {
      running.forEach(Cluster::close);
    }
  }

  /** Several partitions of metadata, so that Kafka's partitioner must agree with the restore's. */
  private static Cluster three(String name, Path store) throws Exception {
    return new Cluster(name, 3, 3)
        .tiering(Map.of("store", store.toString()))
        .set(
            "rlmm.config.remote.log.metadata.topic.num.partitions=7\n"
                + "broker.session.timeout.ms=6000");
  }

  private static LostCluster lose(Cluster cluster, Path store) throws Exception {
    try (cluster) {
      return new LostCluster(cluster.start(), store);
    }
  }

  /** Uploads a folder with a segment between each two borders, and a batch for each offset. */
  private static void upload(Path store, int epoch, String history, int... borders)
      throws Exception {
    Path folder = Files.createDirectories(Host.WORK.resolve("leader" + epoch + "/forked-0"));
    Files.writeString(folder.resolve("leader-epoch-checkpoint"), history);
    for (int index = 0; index < borders.length; index++) {
      Path file = Files.createFile(folder.resolve("%020d.log".formatted(borders[index])));
      for (int offset = borders[index];
          offset < borders[Math.min(index + 1, borders.length - 1)];
          offset++) {
        SimpleRecord record = new SimpleRecord(offset, (offset + " of " + epoch).getBytes(UTF_8));
        MemoryRecords batch = MemoryRecords.withRecords(offset, Compression.NONE, epoch, record);
        byte[] bytes = new byte[batch.sizeInBytes()];
        batch.buffer().get(bytes);
        Files.write(file, bytes, StandardOpenOption.APPEND);
      }
    }
    Host.segue("upload", folder, store).orFail();
  }
}
