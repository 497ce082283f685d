package segue.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.apache.kafka.common.IsolationLevel.READ_COMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrowsExactly;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static segue.kafka.Checks.assertContains;

import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.apache.kafka.common.protocol.types.Field;
import org.apache.kafka.common.protocol.types.Schema;
import org.apache.kafka.common.protocol.types.Type;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Compression and encryption, set up with the names of Aiven's plugin. */
final class TransformIT {
  private static final Path STORE = Host.WORK.resolve("transformed");
  private static final int CHUNK = 100_000;

  private record Form(boolean compressed, KeyFiles keys) {}

  @Test
  @Tag("manager")
  void segueReadsWhatJavaWrote() throws Exception {
    for (Form form : forms()) {
      Sample sample = Sample.of("theirs", false);
      byte[] offsets = "offsets".getBytes(UTF_8);
      Map<String, byte[]> indexes =
          Map.of(
              "offset",
              offsets,
              "timestamp",
              new byte[0],
              "producerSnapshot",
              offsets,
              "leaderEpoch",
              offsets);
      new StoredSegment(STORE, sample.metadata(), form.keys())
          .write(sample.bytes(), indexes, CHUNK, form.compressed());
      try (RemoteStorageManager manager = ManagerIT.open(settings(STORE, form))) {
        ManagerIT.checkWhole(manager, sample);
        assertEquals(
            "offsets",
            new String(
                manager.fetchIndex(sample.metadata(), IndexType.LEADER_EPOCH).readAllBytes(),
                UTF_8));
        // It has no checksum and no whole entry, so Kafka is left to scan.
        assertEquals(-1, manager.fetchIndex(sample.metadata(), IndexType.OFFSET).read());
        assertEquals(-1, manager.fetchIndex(sample.metadata(), IndexType.TIMESTAMP).read());
      }
    }
  }

  @Test
  @Tag("manager")
  void javaReadsWhatSegueWrote() throws Exception {
    for (Form form : forms()) {
      Sample sample = Sample.of("ours", true);
      try (RemoteStorageManager manager = ManagerIT.open(settings(STORE, form))) {
        manager.copyLogSegmentData(sample.metadata(), sample.data());
      }
      StoredSegment stored = new StoredSegment(STORE, sample.metadata(), form.keys());
      assertEquals(form.compressed(), stored.manifest().get("compression").asBoolean());
      assertTrue(Arrays.equals(sample.bytes(), stored.readLog()), "the bytes differ");
      assertEquals("TRANSACTION", new String(stored.readIndex("transaction"), UTF_8));
    }
  }

  @Test
  @Tag("manager")
  void kafkasOwnSchemaReadsTheCustomMetadata() throws Exception {
    Map<String, String> settings = settings(STORE, new Form(true, null));
    settings.put("key.prefix", "east/");
    settings.put("custom.metadata.fields.include", "OBJECT_KEY, remote_size,OBJECT_PREFIX");
    Sample sample = Sample.of("noted", true);
    byte[] custom;
    try (RemoteStorageManager manager = ManagerIT.open(settings)) {
      custom = manager.copyLogSegmentData(sample.metadata(), sample.data()).orElseThrow().value();
    }
    StoredSegment stored = new StoredSegment(STORE.resolve("east"), sample.metadata(), null);
    long size = 0;
    for (String suffix : List.of(".log", ".indexes", ".rsm-manifest")) {
      size += Files.size(stored.file(suffix));
    }
    Field fields =
        Field.TaggedFieldsSection.of(
            0,
            new Field("size", Type.VARLONG),
            1,
            new Field("prefix", Type.COMPACT_STRING),
            2,
            new Field("key", Type.COMPACT_STRING));
    assertEquals(
        Map.of(0, size, 1, "east/", 2, stored.stem()),
        new Schema(fields).read(ByteBuffer.wrap(custom)).get(fields.name));
  }

  @Test
  @Tag("manager")
  void aMissingKeyIsNamedAndCounted() throws Exception {
    Sample sample = Sample.of("locked", false);
    try (RemoteStorageManager manager =
        ManagerIT.open(settings(STORE, new Form(false, KeyFiles.generate("lost"))))) {
      manager.copyLogSegmentData(sample.metadata(), sample.data());
    }
    try (RemoteStorageManager manager = ManagerIT.open(settings(STORE, new Form(false, null)))) {
      long before = ManagerIT.metric("segue_unreadable_fetches_total");
      assertContains(
          assertThrowsExactly(
                  RemoteStorageException.class,
                  () -> manager.fetchIndex(sample.metadata(), IndexType.TRANSACTION))
              .getMessage(),
          "\"lost\"");
      assertEquals(before + 1, ManagerIT.metric("segue_unreadable_fetches_total"));
    }
  }

  @Test
  @Tag("broker")
  void aBrokerServesATopicThatIsPartlyPlainAndPartlyUnderTwoKeys() throws Exception {
    Path store = Host.WORK.resolve("mixed");
    Map<String, String> settings = settings(store, new Form(false, null));
    settings.put("fetch.chunk.cache.size", "1000000");
    try (Cluster cluster = Cluster.single("rotating", settings).start()) {
      Node broker = cluster.broker(1);
      Topic topic = new Topic(cluster, "mixed", Topic.TIERED);
      topic.write(500);
      for (String id : List.of("first", "second")) {
        topic.awaitTiered();
        broker.stop();
        settings.putAll(settings(store, new Form(true, KeyFiles.generate(id))));
        settings.put("chunk.size", "4096");
        broker.emptyIndexCache();
        cluster.tiering(settings).start();
        topic.write(500);
      }
      topic.awaitTiered();
      topic.checkRead(READ_COMMITTED);
      assertContains(broker.log(), "only Aiven's plugin uses: rsm.config.fetch.chunk.cache.size");
    }

    StringBuilder manifests = new StringBuilder();
    try (Stream<Path> files = Files.walk(store)) {
      for (Path file : files.filter(file -> file.toString().endsWith(".rsm-manifest")).toList()) {
        manifests.append(Files.readString(file));
      }
    }
    for (String kind : List.of("\"compression\":false", "\"first:", "\"second:")) {
      assertContains(manifests.toString(), kind);
    }
  }

  private static List<Form> forms() throws Exception {
    KeyFiles keys = KeyFiles.generate("main");
    return List.of(new Form(true, null), new Form(false, keys), new Form(true, keys));
  }

  private static Map<String, String> settings(Path store, Form form) {
    Map<String, String> settings = new HashMap<>();
    settings.put(
        "storage.backend.class",
        "io.aiven.kafka.tieredstorage.storage.filesystem.FileSystemStorage");
    settings.put("storage.root", store.toString());
    settings.put("chunk.size", String.valueOf(CHUNK));
    settings.put("compression.enabled", String.valueOf(form.compressed()));
    if (form.keys() != null) {
      settings.putAll(form.keys().settings());
      settings.put("encryption.enabled", "true");
      settings.put("encryption.key.pair.id", form.keys().id());
    }
    return settings;
  }
}
