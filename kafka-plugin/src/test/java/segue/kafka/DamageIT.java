package segue.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.apache.kafka.common.IsolationLevel.READ_COMMITTED;
import static org.apache.kafka.common.IsolationLevel.READ_UNCOMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static segue.kafka.Checks.assertContains;
import static segue.kafka.Checks.await;

import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.common.IsolationLevel;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Objects of a real broker's bucket are damaged or lost. */
@Tag("safety")
final class DamageIT {
  private static final Path STORE = Host.WORK.resolve("damage-store");
  private static final String MANIFEST = ".rsm-manifest";
  private static Cluster cluster;

  /** A node that is never started. */
  private static String target;

  @BeforeAll
  static void start() throws Exception {
    cluster = Cluster.single("damage", Map.of("store", STORE.toString())).start();
    target = "--log-dir=" + Cluster.single("damage-new", Map.of()).format().broker(1).data();
  }

  @AfterAll
  static void stop() {
    cluster.close();
  }

  @Test
  void aFlippedBitIsAnErrorAndVerifyFindsIt() throws Exception {
    checkFlips("checked", true);
  }

  @Test
  void withNoChecksumsAFlippedBitSkipsNoRecordAndShowsNoAbortedOne() throws Exception {
    checkFlips("unchecked", false);
  }

  @Test
  void verifyAndRestoreNameTheOffsetsOfALostFirstOrLastSegmentOrOfAll() throws Exception {
    Topic topic = new Topic(cluster, "lost", Topic.TIERED);
    topic.write(600);
    long last = topic.awaitTiered() - 1;
    List<Path> manifests = topic.objects(STORE, MANIFEST);
    Path newest = manifests.get(manifests.size() - 1);
    remove(manifests.get(0));
    checkNamed(topic, "offsets 0 to " + (Host.baseOffset(manifests.get(1)) - 1) + " ");
    remove(newest);
    checkNamed(topic, "offsets " + Host.baseOffset(newest) + " to " + last + " ");
    for (Path manifest : topic.objects(STORE, MANIFEST)) {
      remove(manifest);
    }
    checkNamed(topic, "offsets 0 to " + last + " ");
  }

  @Test
  void dataThatHasLostTheOldestManifestOfALogWithNoRecordIsAProblemAndIsKept() throws Exception {
    Topic topic = new Topic(cluster, "headless", Topic.TIERED);
    topic.write(600);
    topic.awaitTiered();
    stripChecksums(topic);
    for (Path record : topic.objects(STORE, ".record")) {
      Files.delete(record);
    }
    Path data = topic.objects(STORE, ".log").get(0);
    Files.delete(topic.objects(STORE, MANIFEST).get(0));
    checkNamed(topic, data.getFileName() + " has no manifest");
    Host.segue("verify", STORE, topic.partition, "--delete-orphans=0s", "--force");
    assertTrue(Files.exists(data));
  }

  /** Damages five segments, each in another way. */
  private static void checkFlips(String name, boolean hasChecksums) throws Exception {
    Topic topic = new Topic(cluster, name, Topic.TIERED);
    topic.write(600);
    topic.writeTransactions();
    topic.awaitTiered();
    cluster.broker(1).stop();
    if (!hasChecksums) {
      stripChecksums(topic);
    }
    Host.segue("verify", STORE, topic.partition).orFail();
    List<Path> manifests = topic.objects(STORE, MANIFEST);
    List<Path> damaged = new ArrayList<>(manifests.subList(0, 4));
    // The second batch's offset and length, an entry's position, an entry's time and a producer.
    flip(sibling(damaged.get(0), ".log"), secondBatch(damaged.get(0)) + 6, 2);
    flip(sibling(damaged.get(1), ".log"), secondBatch(damaged.get(1)) + 10, 0x40);
    flip(sibling(damaged.get(2), ".indexes"), position(damaged.get(2), "offset") + 5, 1);
    flip(sibling(damaged.get(3), ".indexes"), position(damaged.get(3), "timestamp") + 3, 1);
    for (Path manifest : manifests) {
      if (damaged.size() == 4 && position(manifest, "transaction") >= 0) {
        flip(sibling(manifest, ".indexes"), position(manifest, "transaction") + 8, 1);
        damaged.add(manifest);
      }
    }
    cluster.start();
    Host.Outcome verified = Host.segue("verify", STORE, topic.partition);
    assertEquals(1, verified.status());
    assertContains(verified.out(), "5 problems");
    for (Path manifest : damaged) {
      String segment = manifest.getFileName().toString().replace(MANIFEST, "");
      assertContains(verified.out(), segment);
      long next = Host.baseOffset(manifests.get(manifests.indexOf(manifest) + 1));
      // A committed read of any segment would stop at the damaged transaction index.
      IsolationLevel level = manifest == damaged.get(4) ? READ_COMMITTED : READ_UNCOMMITTED;
      boolean failed = readOrFail(topic, level, Host.baseOffset(manifest), next, segment);
      assertTrue(failed || !hasChecksums, segment + " was served");
    }
  }

  /** Returns whether the broker refused the segment. What the consumer got must be right. */
  private static boolean readOrFail(
      Topic topic, IsolationLevel level, long start, long end, String segment) throws Exception {
    List<Topic.Row> read = new ArrayList<>();
    try (Consumer<byte[], byte[]> consumer = topic.consumer(level, start)) {
      await(
          "the end of " + segment + ", or its refusal",
          () -> {
            for (var found : consumer.poll(Duration.ofMillis(100))) {
              String value = new String(found.value(), UTF_8);
              read.add(new Topic.Row(found.offset(), found.timestamp(), value));
            }
            return consumer.position(topic.partition) >= end || isRefused(segment);
          });
    }
    var expected = topic.expected(level).stream().filter(row -> row.offset() >= start);
    assertIterableEquals(expected.limit(read.size()).toList(), read);
    return isRefused(segment);
  }

  private static boolean isRefused(String segment) throws Exception {
    return cluster.broker(1).log().contains(" segment " + segment + ": ");
  }

  private static void checkNamed(Topic topic, String words) throws Exception {
    Host.Outcome verified = Host.segue("verify", STORE, topic.partition);
    assertEquals(1, verified.status());
    assertContains(verified.out(), words);
    if (cluster.kafka.isAtLeast("4")) {
      String only = "--topic=" + topic.partition.topic();
      Host.Outcome restored = Host.segue("restore", STORE, target, only, "--dry-run");
      assertEquals(1, restored.status());
      assertContains(restored.out(), words);
    }
  }

  /** Leaves its manifests as Aiven's plugin writes them. */
  private static void stripChecksums(Topic topic) throws Exception {
    for (Path manifest : topic.objects(STORE, MANIFEST)) {
      Files.writeString(manifest, Files.readString(manifest).replaceAll(",\"checksums\".*", "}}"));
      assertFalse(Files.readString(manifest).contains("crc32c"));
    }
    for (Path summary : topic.objects(STORE, "")) {
      if (summary.getFileName().toString().startsWith("0-summary")) {
        Files.delete(summary);
      }
    }
  }

  private static void remove(Path manifest) throws Exception {
    for (String suffix : List.of(MANIFEST, ".log", ".indexes")) {
      Files.delete(sibling(manifest, suffix));
    }
  }

  private static int secondBatch(Path manifest) throws Exception {
    return 12 + ByteBuffer.wrap(Files.readAllBytes(sibling(manifest, ".log"))).getInt(8);
  }

  /** Where an index begins, or -1 if the segment lacks it. */
  private static int position(Path manifest, String index) throws Exception {
    Pattern span = Pattern.compile("\"" + index + "\":\\{\"position\":(\\d+)");
    Matcher found = span.matcher(Files.readString(manifest));
    return found.find() ? Integer.parseInt(found.group(1)) : -1;
  }

  private static Path sibling(Path manifest, String suffix) {
    return Path.of(manifest.toString().replace(MANIFEST, suffix));
  }

  private static void flip(Path file, int position, int mask) throws Exception {
    byte[] bytes = Files.readAllBytes(file);
    bytes[position] ^= (byte) mask;
    Files.write(file, bytes);
  }
}
