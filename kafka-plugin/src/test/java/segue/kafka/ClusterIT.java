package segue.kafka;

import static org.apache.kafka.common.IsolationLevel.READ_COMMITTED;
import static org.apache.kafka.common.IsolationLevel.READ_UNCOMMITTED;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static segue.kafka.Checks.await;

import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewPartitionReassignment;
import org.apache.kafka.common.ElectionType;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** One partition on three brokers and a separate controller, through one failure after another. */
@Tag("cluster")
final class ClusterIT {
  private final Path store = Host.WORK.resolve("cluster-store");
  private Cluster cluster;
  private Topic topic;

  @Test
  void theRightRecordsSurviveAKillDuringACopyAReassignmentAndAnUncleanElection() throws Exception {
    try (Cluster own = new Cluster("cluster", 3, 0).tiering(Map.of("store", store.toString()))) {
      cluster = own.set("broker.session.timeout.ms=4000");
      // So slow that a copy is caught in the middle.
      cluster.broker(1).settings.put("rsm.config.upload.rate", "32KiB");
      cluster.start();
      topic =
          new Topic(cluster, "orders", Topic.TIERED, Topic.SMALL_SEGMENT, List.of(List.of(1, 2)));
      killTheLeaderDuringACopy();
      moveToAnEmptyBroker();
      electUncleanly();
    }
  }

  private void killTheLeaderDuringACopy() throws Exception {
    topic.writeTransactions();
    Node leader = cluster.broker(1);
    await("a copy to be under way", () -> count(leader, "Copied ") > 1 && isCopying(leader));
    leader.kill();
    assertTrue(isCopying(leader), "the copy ended before the kill");
    topic.awaitInSync(2);
    topic.write(300);
    topic.awaitTiered(2);
    check();
    leader.settings.remove("rsm.config.upload.rate");
    leader.start();
    topic.awaitInSync(1, 2);
  }

  private void moveToAnEmptyBroker() throws Exception {
    try (Admin admin = cluster.admin()) {
      NewPartitionReassignment replicas = new NewPartitionReassignment(List.of(3, 1));
      admin.alterPartitionReassignments(Map.of(topic.partition, Optional.of(replicas))).all().get();
    }
    topic.awaitInSync(1, 3);
    await("broker 3 to lead", () -> topic.describe().leader().id() == 3);
    assertTrue(Host.baseOffset(Host.files(topic.folder(3), ".log").get(0)) > 0, "it copied it all");
    topic.writeTransactions();
    topic.awaitTiered(3);
    check();
  }

  /** What broker 3 alone had is tiered, and then becomes a dead branch. */
  private void electUncleanly() throws Exception {
    long fork = topic.endOffset(READ_UNCOMMITTED);
    cluster.broker(1).stop();
    topic.awaitInSync(3);
    topic.write(600);
    assertTrue(topic.awaitTiered(3) > fork, "nothing of the dead branch is tiered");
    cluster.broker(3).kill();
    cluster.broker(1).start();
    await("the leader to be missed", () -> topic.describe().leader() == null);
    try (Admin admin = cluster.admin()) {
      admin.electLeaders(ElectionType.UNCLEAN, Set.of(topic.partition)).all().get();
    }
    topic.keep(0, fork);
    topic.write(900);
    cluster.broker(3).start();
    topic.awaitInSync(1, 3);
    topic.awaitTiered(1);
    check();
  }

  private void check() throws Exception {
    topic.checkRead(READ_UNCOMMITTED);
    topic.checkRead(READ_COMMITTED);
    Host.segue("verify", store).orFail();
    List<String> tiered =
        Host.segue("cat", store, topic.partition, "--from=earliest", "--format=value")
            .orFail()
            .lines()
            .toList();
    assertFalse(tiered.isEmpty());
    Stream<String> written = topic.expected(READ_UNCOMMITTED).stream().map(Topic.Row::value);
    assertIterableEquals(written.limit(tiered.size()).toList(), tiered);
  }

  private static boolean isCopying(Node broker) throws Exception {
    return count(broker, "Copying ") > count(broker, "Copied ");
  }

  private static long count(Node broker, String verb) throws Exception {
    return broker.log().lines().filter(line -> line.contains("] " + verb + "0000")).count();
  }
}
