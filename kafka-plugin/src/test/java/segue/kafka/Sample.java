package segue.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Optional;
import java.util.Random;
import java.util.zip.CRC32C;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;

/**
 * A segment of one batch, whose records are arbitrary bytes. Each of its indexes holds the name of
 * its type.
 */
record Sample(RemoteLogSegmentMetadata metadata, LogSegmentData data, byte[] bytes) {
  /** Large enough to take several requests. */
  private static final int SIZE = 3 << 20;

  static Sample of(String topic, boolean aborts) throws IOException {
    return in(Host.WORK, topic, aborts);
  }

  static Sample in(Path parent, String topic, boolean aborts) throws IOException {
    byte[] bytes = new byte[SIZE];
    new Random(topic.hashCode()).nextBytes(bytes);
    ByteBuffer batch = ByteBuffer.wrap(bytes).putLong(100).putInt(SIZE - 12).putInt(2);
    batch.put((byte) 2).putInt(0).putShort((short) 0).putInt(99).putInt(57, 100);
    CRC32C crc = new CRC32C();
    crc.update(bytes, 21, SIZE - 21);
    batch.putInt(17, (int) crc.getValue());
    Path folder = Files.createTempDirectory(parent, "segment");
    LogSegmentData data =
        new LogSegmentData(
            Files.write(folder.resolve("log"), bytes),
            index(folder, IndexType.OFFSET),
            index(folder, IndexType.TIMESTAMP),
            aborts ? Optional.of(index(folder, IndexType.TRANSACTION)) : Optional.empty(),
            index(folder, IndexType.PRODUCER_SNAPSHOT),
            ByteBuffer.wrap(IndexType.LEADER_EPOCH.name().getBytes(UTF_8)));
    RemoteLogSegmentId id =
        RemoteLogSegmentId.generateNew(new TopicIdPartition(Uuid.randomUuid(), 3, topic));
    Map<Integer, Long> epochs = Map.of(2, 100L, 5, 150L);
    return new Sample(
        new RemoteLogSegmentMetadata(id, 100, 199, 7000, 1, 8000, SIZE, epochs, !aborts),
        data,
        bytes);
  }

  private static Path index(Path folder, IndexType type) throws IOException {
    return Files.writeString(folder.resolve(type.name()), type.name());
  }
}
