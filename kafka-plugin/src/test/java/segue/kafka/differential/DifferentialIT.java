package segue.kafka.differential;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.nio.file.Files;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.NavigableMap;
import java.util.Objects;
import java.util.Random;
import java.util.TreeMap;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import segue.kafka.Host;

/**
 * Each round writes, disturbs the cluster and then reads both sides. Wherever both hold an offset
 * range they must agree, except for records that the cleaner has since removed from Kafka.
 */
@Tag("differential")
final class DifferentialIT {
  /** Each round compares this many of the newest offsets. The last compares all. */
  private static final long WINDOW = 600;

  private static final Pattern RESUME = Pattern.compile("--from (\\d+) reads what follows");
  private static final Pattern LOST = Pattern.compile("(\\w+)-0: offsets (\\d+) to (\\d+) left");
  private static final ObjectMapper JSON = new ObjectMapper();

  private record Read(long timestamp, String key, String value) {}

  private final Uploaders cluster;
  private final Workload workload;
  private final Random random;
  private final Map<Boolean, KafkaConsumer<String, String>> consumers = new HashMap<>();
  private final Map<String, Long> counts = new TreeMap<>();

  DifferentialIT() throws Exception {
    long seed = Long.getLong("seed");
    random = new Random(seed);
    cluster = new Uploaders();
    workload = new Workload(cluster, new Random(seed));
    for (boolean committed : List.of(false, true)) {
      Map<String, Object> config = cluster.clientConfig();
      config.put("isolation.level", committed ? "read_committed" : "read_uncommitted");
      config.putAll(Map.of("auto.offset.reset", "earliest", "fetch.max.wait.ms", 10));
      consumers.put(
          committed,
          new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer()));
    }
  }

  @Test
  void segueCatAgreesWithKafkasConsumer() throws Exception {
    try (cluster) {
      run(Integer.getInteger("rounds"));
    }
    System.out.println("segue and Kafka agree: " + counts);
  }

  private void run(int rounds) throws Exception {
    for (int round = 1; round <= rounds; round++) {
      workload.write();
      disturb(round == rounds / 2);
      for (String topic : Workload.TOPICS) {
        compare(topic, WINDOW);
      }
      if (round % 20 == 0) {
        System.out.println("round " + round + ": " + counts);
      }
    }
    for (int broker : Uploaders.BROKERS) {
      if (!cluster.isUploading(broker)) {
        cluster.startUploader(broker);
      }
    }
    for (Map.Entry<String, Long> end : workload.finish().entrySet()) {
      for (int waits = 0; tiered(end.getKey())[1] < end.getValue(); waits++) {
        check(waits < 300, end.getKey() + " is not tiered up to " + end.getValue());
        Thread.sleep(200);
      }
      compare(end.getKey(), Long.MAX_VALUE);
    }
    checkWhatWasSaid();
  }

  private void disturb(boolean mustCrash) throws Exception {
    for (int broker : Uploaders.BROKERS) {
      if (!cluster.isUploading(broker)) {
        if (random.nextInt(4) == 0) {
          cluster.startUploader(broker);
        }
      } else if (random.nextInt(5) == 0) {
        cluster.killUploader(broker);
        count("uploaders killed", 1);
      }
    }
    if (random.nextInt(6) == 0) {
      workload.deleteRecords();
      count("DeleteRecords", 1);
    }
    if (random.nextInt(3) == 0) {
      count("changes of leader", workload.changeLeader() ? 1 : 0);
    }
    if (random.nextInt(25) == 0 || mustCrash) {
      workload.awaitReplicas();
      cluster.crash(Uploaders.BROKERS.get(random.nextInt(Uploaders.BROKERS.size())));
      count("brokers killed", 1);
    }
  }

  /** The log start and the next offset in the store. */
  private long[] tiered(String topic) throws Exception {
    Host.Outcome listed = cluster.segue("ls", "--topic", topic, "--json");
    JsonNode row = JSON.readTree(listed.out().isEmpty() ? "[]" : listed.out()).path(0);
    check(row.isMissingNode() || listed.status() == 0, listed.err());
    return new long[] {row.path("start_offset").asLong(), row.path("next_offset").asLong()};
  }

  private void compare(String topic, long window) throws Exception {
    long[] tiered = tiered(topic);
    for (boolean committed : List.of(false, true)) {
      long from = Math.max(tiered[0], tiered[1] - window);
      while (from < tiered[1]) {
        from = compareFrom(topic, from, tiered[1], committed);
      }
    }
  }

  /** Compares up to the end or to a hole, and returns where to go on. */
  private long compareFrom(String topic, long from, long end, boolean committed) throws Exception {
    String line = "%s-0 --format json --from %d --to %d".formatted(topic, from, end);
    line += committed ? " --read-committed" : "";
    Host.Outcome cat = cluster.segue("cat", line.split(" "));
    NavigableMap<Long, Read> ours = new TreeMap<>();
    for (String text : cat.out().lines().toList()) {
      JsonNode record = JSON.readTree(text);
      String key = record.get("key").textValue();
      Read read = new Read(record.get("timestamp").asLong(), key, record.get("value").textValue());
      check(ours.put(record.get("offset").asLong(), read) == null, line + " repeats " + text);
    }
    boolean whole = cat.status() == 0 && !cat.err().contains("open transaction");
    long reached = whole ? end : ours.isEmpty() ? from : ours.lastKey() + 1;
    // Kafka is read second, so it can only have lost records meanwhile.
    NavigableMap<Long, Read> theirs = consume(topic, from, reached, committed);
    // The store may have been filled from the other replica, whose cleaner has come further.
    // Whether
    // a cleaner could have removed each record that segue lacks is checked against what was
    // written.
    int inKafka = theirs.size();
    if (topic.equals(Workload.COMPACTED)) {
      theirs.keySet().retainAll(ours.keySet());
    }
    count("records cleaned on the other replica only", inKafka - theirs.size());
    theirs.forEach((offset, read) -> same(topic, offset, read, ours.get(offset)));
    count("records compared", theirs.size());
    checkAgainstWritten(topic, from, reached, committed, ours);

    if (cat.status() == 0 || cat.err().contains("below the log start")) {
      return end;
    }
    Matcher resume = RESUME.matcher(cat.err());
    check(resume.find(), line + " failed: " + cat.err());
    count("reads stopped at a hole", 1);
    return Long.parseLong(resume.group(1));
  }

  /** What Kafka no longer has must still be what was written, and must not have come back. */
  private void checkAgainstWritten(
      String topic, long from, long end, boolean committed, NavigableMap<Long, Read> ours) {
    NavigableMap<Long, Workload.Written> written = workload.written.get(topic);
    Map<String, Long> newest = new HashMap<>();
    ours.forEach(
        (offset, read) -> {
          Workload.Written record = written.get(offset);
          boolean visible = record != null && !(committed && record.aborted());
          same(
              topic,
              offset,
              visible ? new Read(read.timestamp(), record.key(), record.value()) : null,
              read);
          newest.put(read.key(), offset);
        });
    Map<String, Long> last = new HashMap<>();
    written.forEach((offset, r) -> last.compute(r.key(), (key, old) -> r.aborted() ? old : offset));
    for (var entry : written.subMap(from, end).entrySet()) {
      long offset = entry.getKey();
      Workload.Written record = entry.getValue();
      if (ours.containsKey(offset) || (committed && record.aborted())) {
        continue;
      }
      String what = "%s: segue lacks offset %d, %s".formatted(topic, offset, record);
      check(topic.equals(Workload.COMPACTED), what);
      boolean isLast = Objects.equals(last.get(record.key()), offset);
      check(!isLast || record.value() == null, what);
      boolean revived = committed && isLast && newest.containsKey(record.key());
      check(
          !revived || ours.get(newest.get(record.key())).value() == null,
          what + ", so its key is back");
    }
  }

  private NavigableMap<Long, Read> consume(String topic, long from, long end, boolean committed) {
    KafkaConsumer<String, String> consumer = consumers.get(committed);
    TopicPartition partition = new TopicPartition(topic, 0);
    consumer.assign(List.of(partition));
    consumer.seek(partition, from);
    NavigableMap<Long, Read> read = new TreeMap<>();
    for (int polls = 0; consumer.position(partition) < end; polls++) {
      check(polls < 3000, topic + ": Kafka does not serve up to " + end + ", which segue did");
      for (ConsumerRecord<String, String> record : consumer.poll(Duration.ofMillis(20))) {
        read.put(record.offset(), new Read(record.timestamp(), record.key(), record.value()));
      }
    }
    return read.headMap(end, false);
  }

  /** Every hole and every deletion that was not followed must have been warned of. */
  private void checkWhatWasSaid() throws Exception {
    for (int broker : Uploaders.BROKERS) {
      cluster.killUploader(broker);
    }
    String said = Files.readString(cluster.said());
    check(!said.contains("not the log that was tiered"), "an uploader saw a conflict");
    check(!said.contains("dead branch"), "an uploader saw a fork, and there was none");
    count("segments replaced by their cleaned form", said.split("replaces tiered", -1).length - 1);
    for (JsonNode partition : JSON.readTree(cluster.segue("verify", "--json").out())) {
      String topic = partition.get("topic").asText();
      for (JsonNode problem : partition.get("problems")) {
        check(problem.get("kind").asText().equals("Missing"), problem.toString());
        long first = problem.get("start_offset").asLong();
        boolean named =
            LOST.matcher(said)
                .results()
                .filter(lost -> lost.group(1).equals(topic))
                .anyMatch(
                    m ->
                        Long.parseLong(m.group(2)) <= first && first <= Long.parseLong(m.group(3)));
        check(named, "no uploader said so: " + problem);
        count("holes", 1);
      }
    }
    check(tiered(Workload.COMPACTED)[0] == 0, "the compacted log has lost its start");
    check(
        !said.contains(Workload.EXPIRING + "-0: the broker has deleted"),
        "retention cut the store");
    long start = tiered(Workload.TRIMMED)[0];
    check(start <= workload.deletedBelow, "the store starts at " + start);
    check(
        start == workload.deletedBelow
            || said.contains("starts at offset " + workload.deletedBelow),
        "records below " + workload.deletedBelow + " are served with no warning");
  }

  private static void same(String topic, long offset, Read expected, Read found) {
    check(
        Objects.equals(expected, found),
        "%s: offset %d should be %s, and segue has %s".formatted(topic, offset, expected, found));
  }

  private void count(String what, long more) {
    counts.merge(what, more, Long::sum);
  }

  private static void check(boolean holds, String message) {
    if (!holds) {
      throw new AssertionError(message);
    }
  }
}
