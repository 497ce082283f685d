import static org.apache.kafka.common.IsolationLevel.READ_COMMITTED;
import static org.apache.kafka.common.IsolationLevel.READ_UNCOMMITTED;

import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.common.IsolationLevel;

/** The plugin in a real broker, on LocalStack. The tests share the broker but no topic. */
final class BrokerTests {
  private static final String ENDPOINT =
      Objects.requireNonNull(System.getenv("SEGUE_TEST_LOCALSTACK"));
  private static final String BUCKET = "segue-test";
  private static final String PREFIX = "tiered/";
  private static final Broker BROKER = new Broker("broker");
  private static final HttpClient HTTP =
      HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

  /** About a dozen segments. */
  private static final int RECORDS = 1500;

  private BrokerTests() {}

  public static void aBadSettingStopsTheStartAndIsNamed() throws Exception {
    Broker refused = new Broker("refused");
    String store = Host.WORK.resolve("unused").toString();
    Host.Outcome start = refused.start(Map.of("store", store, "memory", "plenty"));
    Check.contains(start.err(), "exited while starting");
    Check.that(refused.log().contains("rsm.config.memory: \"plenty\""), "the log does not say why");
  }

  public static void logsReachTheBrokersLog() throws Exception {
    String line = "tiers to s3://" + BUCKET + "/" + PREFIX;
    Check.await("the plugin's first line", () -> broker().log().contains(line));
    Check.that(BROKER.log().contains("INFO  [segue-log] segue.kafka: "), "wrong level or logger");
  }

  public static void tieredRecordsAreReadBackCompleteAndInOrder() throws Exception {
    Topic topic = tiered("plain");
    Check.that(hasObjects(topic), "nothing is in the bucket");
    topic.checkRead(READ_UNCOMMITTED);
  }

  public static void abortedTransactionsAreHiddenFromConsumersAndFromSegueCat() throws Exception {
    Topic topic = new Topic(broker(), "transactions", Topic.TIERED);
    topic.writeTransactions();
    long localStart = topic.awaitTiered();
    topic.checkRead(READ_COMMITTED);
    topic.checkRead(READ_UNCOMMITTED);
    checkCat(topic, READ_COMMITTED, localStart);
  }

  public static void segueCatAndVerifyReadTheBrokersBucket() throws Exception {
    Topic topic = tiered("command-line");
    checkCat(topic, READ_UNCOMMITTED, topic.awaitTiered());
    segue("verify", store(PREFIX), topic.partition.toString());
  }

  public static void aSeekByTimestampLandsInTheRemoteLog() throws Exception {
    Topic topic = tiered("seek");
    List<Topic.Row> rows = topic.expected(READ_UNCOMMITTED);
    int index = RECORDS / 3;
    Topic.Row wanted = rows.get(index);
    Check.that(wanted.offset() < topic.awaitTiered(), "the record is still local");
    try (Consumer<byte[], byte[]> consumer = topic.consumer(READ_UNCOMMITTED, 0)) {
      long found =
          consumer
              .offsetsForTimes(Map.of(topic.partition, wanted.timestamp()))
              .get(topic.partition)
              .offset();
      consumer.seek(topic.partition, found);
      Check.sameItems(rows.subList(index, rows.size()), topic.readToEnd(consumer));
    }
  }

  public static void readsAndTieringGoOnAfterARestart() throws Exception {
    Topic topic = tiered("restart");
    BROKER.stop();
    start();
    topic.checkRead(READ_UNCOMMITTED);
    topic.write(RECORDS / 3);
    topic.awaitTiered();
    topic.checkRead(READ_UNCOMMITTED);
  }

  public static void retentionRemovesTheObjects() throws Exception {
    Topic topic = tiered("retention");
    Check.that(hasObjects(topic), "nothing is in the bucket");
    topic.set("retention.ms", "1");
    Check.await("retention", () -> !hasObjects(topic));
  }

  public static void deletingTheTopicRemovesTheObjects() throws Exception {
    Topic topic = tiered("deleted");
    Check.that(hasObjects(topic), "nothing is in the bucket");
    topic.delete();
    Check.await("the deletion", () -> !hasObjects(topic));
  }

  public static void localDataIsServedDuringAnOutageAndRemoteReadsResume() throws Exception {
    Topic topic = tiered("outage");
    long localStart = topic.awaitTiered();
    String failure = "Error occurred while reading the remote data";
    int logged = BROKER.log().length();
    try (Consumer<byte[], byte[]> remote = topic.consumer(READ_UNCOMMITTED, 0);
        Consumer<byte[], byte[]> local = topic.consumer(READ_UNCOMMITTED, localStart)) {
      localstack("pause");
      try {
        Check.await(
            "a remote read to fail",
            () -> {
              Check.equal(0, remote.poll(Duration.ofMillis(200)).count());
              return BROKER.log().indexOf(failure, logged) >= 0;
            });
        topic.write(RECORDS / 3);
        List<Topic.Row> rows = topic.expected(READ_UNCOMMITTED);
        Check.sameItems(rows.subList((int) localStart, rows.size()), topic.readToEnd(local));
      } finally {
        localstack("resume");
      }
      Check.sameItems(topic.expected(READ_UNCOMMITTED), topic.readToEnd(remote));
    }
    Check.that(topic.awaitTiered() > localStart, "tiering did not resume");
    topic.checkRead(READ_UNCOMMITTED);
  }

  public static void aFolderRebuiltBySegueReplicateServesTheSameRecords() throws Exception {
    Topic topic = new Topic(broker(), "rebuilt", Map.of());
    topic.writeTransactions();
    BROKER.stop();

    String name = topic.partition.toString();
    Path rebuilt = Files.createDirectories(Host.WORK.resolve("replica")).resolve(name);
    segue("upload", topic.folder().toString(), store("uploaded"), "--include-active");
    segue(
        "replicate",
        store("uploaded"),
        name,
        "--to=" + rebuilt,
        "--start-at=earliest",
        "--segment-bytes=" + Topic.SMALL_SEGMENT);
    Path original = Files.move(topic.folder(), Host.WORK.resolve("original"));
    Host.run("cp", "-R", rebuilt.toString(), topic.folder().toString()).orFail();
    // The broker's copy is made first, so nothing that Kafka's classes mend here can reach it.
    FolderCheck.compare(original, rebuilt);

    start();
    topic.checkRead(READ_COMMITTED);
    topic.checkRead(READ_UNCOMMITTED);
    topic.write(10);
    topic.checkRead(READ_COMMITTED);
  }

  private static Broker broker() throws Exception {
    if (!BROKER.isRunning()) {
      start();
    }
    return BROKER;
  }

  private static void start() throws Exception {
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
            Host.WORK.resolve("native").toString());
    BROKER.start(plugin, "-XX:TieredStopAtLevel=1").orFail();
  }

  private static Topic tiered(String name) throws Exception {
    Topic topic = new Topic(broker(), name, Topic.TIERED);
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
    Check.sameItems(values, segue(command.toArray(new String[0])).lines().toList());
  }

  private static String segue(String... arguments) throws Exception {
    List<String> command = new ArrayList<>(List.of(arguments));
    command.add(0, System.getProperty("segue.command"));
    return Host.run(Map.of("AWS_ENDPOINT_URL", ENDPOINT), command).orFail();
  }

  private static String store(String prefix) {
    return "s3://" + BUCKET + "/" + prefix;
  }

  private static void localstack(String action) throws Exception {
    Host.run("bash", "-c", "source localstack/servers.sh && localstack_" + action).orFail();
  }

  /** Asks LocalStack itself, so that an object which segue would not list counts too. */
  private static boolean hasObjects(Topic topic) throws Exception {
    String query = "?list-type=2&prefix=" + PREFIX + topic.partition.topic() + "-";
    HttpRequest request =
        HttpRequest.newBuilder(URI.create(ENDPOINT + "/" + BUCKET + query))
            .timeout(Check.PATIENCE)
            .build();
    HttpResponse<String> response = HTTP.send(request, HttpResponse.BodyHandlers.ofString());
    Check.equal(200, response.statusCode());
    return response.body().contains("<Key>");
  }
}
