package segue.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.apache.kafka.common.IsolationLevel.READ_COMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static segue.kafka.Checks.assertContains;
import static segue.kafka.Checks.await;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ScramCredentialInfo;
import org.apache.kafka.clients.admin.ScramMechanism;
import org.apache.kafka.clients.admin.UserScramCredentialUpsertion;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclBindingFilter;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.quota.ClientQuotaAlteration;
import org.apache.kafka.common.quota.ClientQuotaEntity;
import org.apache.kafka.common.quota.ClientQuotaFilter;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourceType;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** A cluster with an encrypted backup, which is restored beside itself and then in its place. */
@Tag("backup")
final class BackupIT {
  private static final String AUTHORIZER =
      """
      authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
      super.users=User:ANONYMOUS
      """;

  private final Path store = Host.WORK.resolve("backup-store-" + System.nanoTime());

  @Test
  void deletedTopicsComeBackBesideTheLiveClusterAndAllMetadataInItsPlace() throws Exception {
    Map<String, String> plugin = new HashMap<>(KeyFiles.generate("main").settings());
    plugin.putAll(Map.of("store", "" + store, "backup", "true"));
    plugin.putAll(Map.of("encryption.enabled", "true", "encryption.key.pair.id", "main"));
    String key = "--key=main=" + plugin.get("encryption.key.pairs.main.private.key.file");
    Topic kept;
    List<Object> metadata;
    try (Cluster live = Cluster.single("backed-up", plugin).set(AUTHORIZER).start()) {
      List<Topic> deleted =
          List.of(new Topic(live, "tiered", Topic.TIERED), new Topic(live, "plain", Map.of()));
      kept = new Topic(live, "kept", Map.of("retention.ms", "123456789"));
      for (Topic topic : deleted) {
        topic.writeTransactions();
      }
      deleted.get(0).awaitTiered();
      addUser(live);
      Instant before = awaitBackup();
      for (Topic topic : deleted) {
        topic.delete();
      }
      kept.write(200);
      awaitBackup();

      try (Cluster beside = restore("beside", key, "--read-only", "--until=" + before)) {
        for (Topic topic : deleted) {
          topic.moveTo(beside);
          topic.checkRead(READ_COMMITTED);
          topic.write(200);
        }
        assertEquals(0, new Topic(beside, kept.partition).endOffset(READ_COMMITTED));
      }
      kept.write(200);
      kept.checkRead(READ_COMMITTED);
      awaitBackup();
      assertEquals(live.id, status().get("cluster_id").asText());
      assertFalse(live.broker(1).log().contains("falling behind"));
      Host.segue("verify", store, key).orFail();
      metadata = describe(live);
      live.destroy();
    }
    try (Cluster restored = restore("in-place", key, "--take-over")) {
      kept.moveTo(restored);
      kept.checkRead(READ_COMMITTED);
      assertEquals(metadata, describe(restored));
    }
  }

  @Test
  void keysThatAChosenTimeBroughtBackOutliveTheNextLoss() throws Exception {
    Map<String, String> plugin =
        Map.of("store", "" + store, "backup", "true", "backup.window", "2m");
    Topic users;
    Instant before;
    try (Cluster first =
        Cluster.single("cleaned", plugin).set("log.cleaner.backoff.ms=200").start()) {
      users =
          new Topic(
              first,
              "users",
              Map.of("cleanup.policy", "compact", "min.cleanable.dirty.ratio", "0"));
      writeKeys(users, "old", 100);
      before = awaitBackup();
      writeKeys(users, "new", 400);
      // A copy of the first segment that has none of the old values.
      await(
          "the cleaner's work in the bucket",
          () -> {
            String tiered = Host.segue("cat", store, "users-0").out();
            return tiered.contains("new") && !tiered.contains("old");
          });
    }
    try (Cluster second = restore("rewound", "--take-over", "--until=" + before)) {
      users.moveTo(second);
      assertEquals(100, users.endOffset(READ_COMMITTED));
      awaitBackup();
    }
    try (Cluster third = restore("rewound-again", "--take-over")) {
      users.moveTo(third);
      List<String> values = new ArrayList<>();
      try (Consumer<byte[], byte[]> consumer = users.consumer(READ_COMMITTED, 0)) {
        while (consumer.position(users.partition) < 100) {
          consumer
              .poll(Duration.ofMillis(100))
              .forEach(read -> values.add(new String(read.value(), UTF_8).strip()));
        }
      }
      assertEquals(Collections.nCopies(100, "old"), values);
    }
  }

  private static void writeKeys(Topic topic, String label, int count) throws Exception {
    byte[] value = "%-500s".formatted(label).getBytes(UTF_8);
    try (Producer<byte[], byte[]> producer = topic.producer(Map.of())) {
      for (int key = 0; key < count; key++) {
        producer.send(new ProducerRecord<>("users", ("" + key).getBytes(UTF_8), value));
      }
    }
  }

  private Cluster restore(String name, String... flags) throws Exception {
    Cluster cluster =
        new Cluster(Kafka.RESTORED, name, 1, 1).installPlugin().set(AUTHORIZER).format();
    List<Object> command = new ArrayList<>(List.of("restore", store, "--log-dir"));
    command.add(cluster.broker(1).data());
    command.addAll(List.of(flags));
    String report = Host.segue(command.toArray()).orFail();
    assertContains(report, "The cut was at");
    return cluster.set(DrillIT.settingsIn(report)).start();
  }

  /** Returns a time of the backup by which all that has happened so far is settled. */
  private Instant awaitBackup() throws Exception {
    long now = System.currentTimeMillis();
    await("a cut", () -> status().at("/brokers/0/complete_to").asLong() >= now + 2100);
    return Instant.ofEpochMilli(status().get("to").asLong());
  }

  private JsonNode status() throws Exception {
    return new ObjectMapper()
        .readTree(Host.segue("status", store, "--json").out())
        .at("/backups/0");
  }

  private static void addUser(Cluster cluster) throws Exception {
    var topics = new ResourcePattern(ResourceType.TOPIC, "ke", PatternType.PREFIXED);
    var read =
        new AccessControlEntry("User:reader", "*", AclOperation.READ, AclPermissionType.ALLOW);
    var user = new ClientQuotaEntity(Map.of("user", "reader"));
    var rate = new ClientQuotaAlteration.Op("consumer_byte_rate", 5e6);
    var scram = new ScramCredentialInfo(ScramMechanism.SCRAM_SHA_256, 4096);
    try (Admin admin = cluster.admin()) {
      admin.createAcls(List.of(new AclBinding(topics, read))).all().get();
      admin.alterClientQuotas(List.of(new ClientQuotaAlteration(user, List.of(rate)))).all().get();
      admin
          .alterUserScramCredentials(
              List.of(new UserScramCredentialUpsertion("reader", scram, "word")))
          .all()
          .get();
    }
  }

  private static List<Object> describe(Cluster cluster) throws Exception {
    ConfigResource kept = new ConfigResource(ConfigResource.Type.TOPIC, "kept");
    try (Admin admin = cluster.admin()) {
      return List.of(
          admin.listTopics().namesToListings().get().get("kept").topicId(),
          admin.listTopics().names().get(),
          admin.describeConfigs(List.of(kept)).all().get().get(kept).get("retention.ms").value(),
          Set.copyOf(admin.describeAcls(AclBindingFilter.ANY).values().get()),
          admin.describeClientQuotas(ClientQuotaFilter.all()).entities().get(),
          admin.describeUserScramCredentials().all().get());
    }
  }
}
