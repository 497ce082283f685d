package segue.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import com.github.luben.zstd.Zstd;
import java.io.ByteArrayOutputStream;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.Key;
import java.security.SecureRandom;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Base64;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import javax.crypto.Cipher;
import javax.crypto.spec.GCMParameterSpec;
import javax.crypto.spec.SecretKeySpec;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.bouncycastle.jce.provider.BouncyCastleProvider;

/**
 * A second reader and writer of compressed and encrypted segments in a folder. It shares no code
 * with segue, and uses the libraries that Aiven's plugin does.
 */
final class StoredSegment {
  private static final ObjectMapper JSON = new ObjectMapper();
  private static final SecureRandom RANDOM = new SecureRandom();
  private static final BouncyCastleProvider BOUNCY_CASTLE = new BouncyCastleProvider();
  private static final int NONCE = 12;

  private final RemoteLogSegmentMetadata metadata;
  private final Path store;

  /** Null for a segment that is not encrypted. */
  private final KeyFiles keys;

  private byte[] dataKey = random(32);
  private byte[] aad = random(32);

  StoredSegment(Path store, RemoteLogSegmentMetadata metadata, KeyFiles keys) {
    this.store = store;
    this.metadata = metadata;
    this.keys = keys;
  }

  String stem() {
    TopicIdPartition partition = metadata.topicIdPartition();
    return "%s-%s/%d/%020d-%s"
        .formatted(
            partition.topic(),
            partition.topicId(),
            partition.partition(),
            metadata.startOffset(),
            metadata.remoteLogSegmentId().id());
  }

  Path file(String suffix) {
    return store.resolve(stem() + suffix);
  }

  /** The indexes are by their names in a manifest. */
  void write(byte[] log, Map<String, byte[]> indexes, int chunk, boolean compress)
      throws Exception {
    ByteArrayOutputStream data = new ByteArrayOutputStream();
    List<Integer> sizes = new ArrayList<>();
    for (int at = 0; at < log.length; at += chunk) {
      byte[] piece = Arrays.copyOfRange(log, at, Math.min(log.length, at + chunk));
      byte[] stored = seal(compress ? Zstd.compress(piece) : piece);
      data.write(stored);
      sizes.add(stored.length);
    }
    ObjectNode manifest = JSON.createObjectNode().put("version", "1").put("compression", compress);
    ObjectNode table =
        manifest
            .putObject("chunkIndex")
            .put("originalChunkSize", chunk)
            .put("originalFileSize", log.length);
    if (compress) {
      table.put("type", "variable").put("transformedChunks", Zstd.compress(pack(sizes)));
    } else {
      table
          .put("type", "fixed")
          .put("transformedChunkSize", sizes.get(0))
          .put("finalTransformedChunkSize", sizes.get(sizes.size() - 1));
    }
    ByteArrayOutputStream joined = new ByteArrayOutputStream();
    ObjectNode spans = manifest.putObject("segmentIndexes").putNull("transaction");
    for (Map.Entry<String, byte[]> index : indexes.entrySet()) {
      byte[] stored = index.getValue().length == 0 ? index.getValue() : seal(index.getValue());
      spans.putObject(index.getKey()).put("position", joined.size()).put("size", stored.length);
      joined.write(stored);
    }
    if (keys != null) {
      byte[] wrapped = rsa(Cipher.ENCRYPT_MODE, keys.pair().getPublic()).doFinal(dataKey);
      manifest
          .putObject("encryption")
          .put("dataKey", keys.id() + ":" + Base64.getEncoder().encodeToString(wrapped))
          .put("aad", aad);
    }
    describe(manifest.putObject("remoteLogSegmentMetadata"));
    Files.createDirectories(file("").getParent());
    Files.write(file(".log"), data.toByteArray());
    Files.write(file(".indexes"), joined.toByteArray());
    Files.write(file(".rsm-manifest"), JSON.writeValueAsBytes(manifest));
  }

  JsonNode manifest() throws Exception {
    JsonNode manifest = JSON.readTree(file(".rsm-manifest").toFile());
    assertEquals(keys != null, manifest.has("encryption"));
    if (keys != null) {
      String[] parts = manifest.at("/encryption/dataKey").asText().split(":");
      assertEquals(keys.id(), parts[0]);
      dataKey =
          rsa(Cipher.DECRYPT_MODE, keys.pair().getPrivate())
              .doFinal(Base64.getDecoder().decode(parts[1]));
      aad = manifest.at("/encryption/aad").binaryValue();
    }
    return manifest;
  }

  byte[] readLog() throws Exception {
    JsonNode manifest = manifest();
    JsonNode table = manifest.get("chunkIndex");
    List<Integer> sizes = new ArrayList<>();
    if (table.get("type").asText().equals("variable")) {
      sizes.addAll(
          unpack(ByteBuffer.wrap(decompress(table.get("transformedChunks").binaryValue()))));
    } else {
      int whole =
          (table.get("originalFileSize").asInt() - 1) / table.get("originalChunkSize").asInt();
      sizes.addAll(Collections.nCopies(whole, table.get("transformedChunkSize").asInt()));
      sizes.add(table.get("finalTransformedChunkSize").asInt());
    }
    ByteBuffer data = ByteBuffer.wrap(Files.readAllBytes(file(".log")));
    ByteArrayOutputStream log = new ByteArrayOutputStream();
    for (int size : sizes) {
      byte[] stored = new byte[size];
      data.get(stored);
      log.write(manifest.get("compression").asBoolean() ? decompress(open(stored)) : open(stored));
    }
    assertEquals(0, data.remaining());
    return log.toByteArray();
  }

  byte[] readIndex(String name) throws Exception {
    JsonNode span = manifest().get("segmentIndexes").get(name);
    int start = span.get("position").asInt();
    return open(
        Arrays.copyOfRange(
            Files.readAllBytes(file(".indexes")), start, start + span.get("size").asInt()));
  }

  private void describe(ObjectNode segment) {
    TopicIdPartition partition = metadata.topicIdPartition();
    segment
        .putObject("remoteLogSegmentId")
        .put("id", metadata.remoteLogSegmentId().id().toString())
        .putObject("topicIdPartition")
        .put("topicId", partition.topicId().toString())
        .putObject("topicPartition")
        .put("topic", partition.topic())
        .put("partition", partition.partition());
    segment
        .put("startOffset", metadata.startOffset())
        .put("endOffset", metadata.endOffset())
        .put("maxTimestampMs", metadata.maxTimestampMs())
        .put("brokerId", metadata.brokerId())
        .put("eventTimestampMs", metadata.eventTimestampMs())
        .set("segmentLeaderEpochs", JSON.valueToTree(metadata.segmentLeaderEpochs()));
  }

  /** For two sizes or more, whose differences fit in three bytes. */
  private static byte[] pack(List<Integer> sizes) {
    List<Integer> others = sizes.subList(0, sizes.size() - 1);
    int base = Collections.min(others);
    ByteBuffer packed = ByteBuffer.allocate(13 + 3 * others.size());
    packed.putInt(sizes.size()).putInt(base).put((byte) 3);
    others.forEach(
        size -> packed.put((byte) ((size - base) >> 16)).putShort((short) (size - base)));
    return packed.putInt(sizes.get(others.size())).array();
  }

  private static List<Integer> unpack(ByteBuffer packed) {
    List<Integer> sizes = new ArrayList<>();
    int count = packed.getInt();
    int base = count > 1 ? packed.getInt() : 0;
    int width = count > 1 ? packed.get() : 0;
    while (sizes.size() < count - 1) {
      int difference = 0;
      for (int i = 0; i < width; i++) {
        difference = difference << 8 | Byte.toUnsignedInt(packed.get());
      }
      sizes.add(base + difference);
    }
    sizes.add(packed.getInt());
    return sizes;
  }

  private static byte[] decompress(byte[] frame) {
    return Zstd.decompress(frame, Math.toIntExact(Zstd.getFrameContentSize(frame)));
  }

  private byte[] seal(byte[] bytes) throws Exception {
    if (keys == null) {
      return bytes;
    }
    byte[] nonce = random(NONCE);
    byte[] sealed = aes(Cipher.ENCRYPT_MODE, nonce).doFinal(bytes);
    return ByteBuffer.allocate(NONCE + sealed.length).put(nonce).put(sealed).array();
  }

  private byte[] open(byte[] stored) throws Exception {
    return keys == null
        ? stored
        : aes(Cipher.DECRYPT_MODE, stored).doFinal(stored, NONCE, stored.length - NONCE);
  }

  private Cipher aes(int mode, byte[] startingWithNonce) throws Exception {
    Cipher cipher = Cipher.getInstance("AES/GCM/NoPadding");
    cipher.init(
        mode,
        new SecretKeySpec(dataKey, "AES"),
        new GCMParameterSpec(128, startingWithNonce, 0, NONCE));
    cipher.updateAAD(aad);
    return cipher;
  }

  private static Cipher rsa(int mode, Key key) throws Exception {
    Cipher cipher = Cipher.getInstance("RSA/NONE/OAEPWithSHA3-512AndMGF1Padding", BOUNCY_CASTLE);
    cipher.init(mode, key);
    return cipher;
  }

  private static byte[] random(int length) {
    byte[] bytes = new byte[length];
    RANDOM.nextBytes(bytes);
    return bytes;
  }
}
