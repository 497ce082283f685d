package segue.kafka;

import static org.apache.kafka.common.IsolationLevel.READ_COMMITTED;
import static org.apache.kafka.common.IsolationLevel.READ_UNCOMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static segue.kafka.Checks.await;

import java.net.http.HttpResponse;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.common.IsolationLevel;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** The plugin in a real broker, on LocalStack. The tests share the broker but no topic. */
@Tag("broker")
final class BrokerIT {
  private static final String ENDPOINT =
      Objects.requireNonNull(System.getenv("SEGUE_TEST_LOCALSTACK"));
  private static final String BUCKET = "segue-test";
  private static final String PREFIX = "tiered-" + Kafka.TESTED.version() + "/";
  private static Cluster cluster;
  private static Node broker;

  /** About a dozen segments. */
  private static final int RECORDS = 1500;

  @BeforeAll
  static void create() throws Exception {
    Map<String, String> plugin =
        Map.of(
            "store",
            "s3://" + BUCKET,
            "key.prefix",
            PREFIX,
            "s3.endpoint",
            ENDPOINT,
            "s3.region",
            "us-east-1",
            "read.deadline",
            "3s",
            "native.dir",
            Host.WORK.resolve("unpacked").toString());
    cluster = Cluster.single("broker", plugin);
    broker = cluster.broker(1);
  }

  @BeforeEach
  void start() throws Exception {
    cluster.start();
  }

  @AfterAll
  static void stop() {
    cluster.close();
  }

  @Test
  void logsReachTheBrokersLog() throws Exception {
    String line = "tiers to s3://" + BUCKET + "/" + PREFIX;
    await("the plugin's first line", () -> broker.log().contains(line));
    assertTrue(broker.log().contains("INFO  [segue-log] segue.kafka: "), "wrong level or logger");
  }

  @Test
  void tieredRecordsAreReadBackCompleteAndInOrder() throws Exception {
    Topic topic = tiered("plain");
    assertTrue(hasObjects(topic), "nothing is in the bucket");
    topic.checkRead(READ_UNCOMMITTED);
  }

  @Test
  void abortedTransactionsAreHiddenFromConsumersAndFromSegueCat() throws Exception {
    Topic topic = new Topic(cluster, "transactions", Topic.TIERED);
    topic.writeTransactions();
    long localStart = topic.awaitTiered();
    topic.checkRead(READ_COMMITTED);
    topic.checkRead(READ_UNCOMMITTED);
    checkCat(topic, READ_COMMITTED, localStart);
  }

  @Test
  void segueCatAndVerifyReadTheBrokersBucket() throws Exception {
    Topic topic = tiered("command-line");
    checkCat(topic, READ_UNCOMMITTED, topic.awaitTiered());
    segue("verify", store(PREFIX), topic.partition.toString());
  }

  @Test
  void aSeekByTimestampLandsInTheRemoteLog() throws Exception {
    Topic topic = tiered("seek");
    List<Topic.Row> rows = topic.expected(READ_UNCOMMITTED);
    int index = RECORDS / 3;
    Topic.Row wanted = rows.get(index);
    assertTrue(wanted.offset() < topic.awaitTiered(), "the record is still local");
    try (Consumer<byte[], byte[]> consumer = topic.consumer(READ_UNCOMMITTED, 0)) {
      long found =
          consumer
              .offsetsForTimes(Map.of(topic.partition, wanted.timestamp()))
              .get(topic.partition)
              .offset();
      consumer.seek(topic.partition, found);
      assertIterableEquals(rows.subList(index, rows.size()), topic.readToEnd(consumer));
    }
  }

  @Test
  void readsAndTieringGoOnAfterARestart() throws Exception {
    Topic topic = tiered("restart");
    broker.stop();
    cluster.start();
    topic.checkRead(READ_UNCOMMITTED);
    topic.write(RECORDS / 3);
    topic.awaitTiered();
    topic.checkRead(READ_UNCOMMITTED);
  }

  @Test
  void retentionLeavesOnlyPartitionRecords() throws Exception {
    Topic topic = tiered("retention");
    assertTrue(hasObjects(topic), "nothing is in the bucket");
    topic.set("retention.ms", "1");
    await("retention", () -> keys(topic).stream().allMatch(key -> key.endsWith(".record")));
    assertTrue(hasObjects(topic), "no record says where the log starts");
  }

  @Test
  void deletingTheTopicRemovesTheObjects() throws Exception {
    Topic topic = tiered("deleted");
    assertTrue(hasObjects(topic), "nothing is in the bucket");
    topic.delete();
    await("the deletion", () -> !hasObjects(topic));
  }

  @Test
  void localDataIsServedDuringAnOutageAndRemoteReadsResume() throws Exception {
    Topic topic = tiered("outage");
    long localStart = topic.awaitTiered();
    String failure = "Error occurred while reading the remote data";
    int logged = broker.log().length();
    try (Consumer<byte[], byte[]> remote = topic.consumer(READ_UNCOMMITTED, 0);
        Consumer<byte[], byte[]> local = topic.consumer(READ_UNCOMMITTED, localStart)) {
      localstack("pause");
      try {
        await(
            "a remote read to fail",
            () -> {
              assertEquals(0, remote.poll(Duration.ofMillis(200)).count());
              return broker.log().indexOf(failure, logged) >= 0;
            });
        topic.write(RECORDS / 3);
        List<Topic.Row> rows = topic.expected(READ_UNCOMMITTED);
        assertIterableEquals(rows.subList((int) localStart, rows.size()), topic.readToEnd(local));
      } finally {
        localstack("resume");
      }
      assertIterableEquals(topic.expected(READ_UNCOMMITTED), topic.readToEnd(remote));
    }
    assertTrue(topic.awaitTiered() > localStart, "tiering did not resume");
    topic.checkRead(READ_UNCOMMITTED);
  }

  @Test
  void aFolderRebuiltBySegueReplicateServesTheSameRecords() throws Exception {
    Topic topic = new Topic(cluster, "rebuilt", Map.of());
    topic.writeTransactions();
    broker.stop();

    String name = topic.partition.toString();
    Path rebuilt = Files.createDirectories(Host.WORK.resolve("replica")).resolve(name);
    segue("upload", topic.folder(1).toString(), store(PREFIX + "uploaded"), "--include-active");
    segue(
        "replicate",
        store(PREFIX + "uploaded"),
        name,
        "--to=" + rebuilt,
        "--start-at=earliest",
        "--segment-bytes=" + Topic.SMALL_SEGMENT);
    Path original = Files.move(topic.folder(1), Host.WORK.resolve("original"));
    Host.run("cp", "-R", rebuilt.toString(), topic.folder(1).toString()).orFail();
    // The broker's copy is made first, so nothing that Kafka's classes repair here can reach it.
    FolderCheck.compare(original, rebuilt);

    cluster.start();
    topic.checkRead(READ_COMMITTED);
    topic.checkRead(READ_UNCOMMITTED);
    topic.write(10);
    topic.checkRead(READ_COMMITTED);
  }

  private static Topic tiered(String name) throws Exception {
    Topic topic = new Topic(cluster, name, Topic.TIERED);
    topic.write(RECORDS);
    topic.awaitTiered();
    return topic;
  }

  private static void checkCat(Topic topic, IsolationLevel isolation, long localStart)
      throws Exception {
    List<String> command =
        new ArrayList<>(List.of("cat", store(PREFIX), topic.partition.toString()));
    command.addAll(List.of("--from", "earliest", "--format", "value"));
    if (isolation == READ_COMMITTED) {
      command.add("--read-committed");
    }
    List<String> values =
        topic.expected(isolation).stream()
            .filter(row -> row.offset() < localStart)
            .map(Topic.Row::value)
            .toList();
    assertIterableEquals(values, segue(command.toArray()).lines().toList());
  }

  private static String segue(Object... arguments) throws Exception {
    return Host.segue(arguments).orFail();
  }

  private static String store(String prefix) {
    return "s3://" + BUCKET + "/" + prefix;
  }

  private static void localstack(String action) throws Exception {
    Host.run("bash", "-c", "source localstack/servers.sh && localstack_" + action).orFail();
  }

  /** Asks LocalStack itself, so that an object which segue would not list counts too. */
  private static boolean hasObjects(Topic topic) throws Exception {
    return !keys(topic).isEmpty();
  }

  private static List<String> keys(Topic topic) throws Exception {
    String query = "?list-type=2&prefix=" + PREFIX + topic.partition.topic() + "-";
    HttpResponse<String> response = Host.get(ENDPOINT + "/" + BUCKET + query);
    assertEquals(200, response.statusCode());
    Matcher found = Pattern.compile("<Key>(.*?)</Key>").matcher(response.body());
    return found.results().map(key -> key.group(1)).toList();
  }
}
