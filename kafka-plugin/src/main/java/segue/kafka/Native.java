package segue.kafka;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.util.stream.LongStream;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/**
 * The boundary to the Rust library, which finds the methods, fields and exceptions here by name.
 *
 * <p>Storages and streams are numbers, and using one that is closed is only an error. A call that
 * waits throws {@link java.io.InterruptedIOException} if its thread is interrupted, and leaves the
 * flag set. A panic is a plain {@link IOException}.
 */
final class Native {
  private Native() {}

  /** Sets up logs and metrics. It is called once, first. */
  static native void start() throws IOException;

  /** Opens a storage from settings in which names and values alternate. */
  static native long open(String[] settings) throws IOException;

  /** Closes a stream, or a storage and its streams. */
  static native void close(long handle) throws IOException;

  /** Passes on what {@link Broker#describe} returns. */
  static native void observe(long storage, String[] facts) throws IOException;

  /** Returns the segment's custom metadata, or null. A log start of -1 is not known. */
  static native byte[] copy(long storage, Segment segment, SegmentFiles files, long logStart)
      throws IOException;

  /** Opens a stream. The inclusive {@code end} counts only if {@code bounded}. */
  static native long fetch(long storage, Segment segment, int start, boolean bounded, int end)
      throws IOException;

  static native int read(long stream, byte[] buffer, int offset, int length) throws IOException;

  static native byte[] fetchIndex(long storage, Segment segment, String type) throws IOException;

  static native void delete(long storage, Segment segment, String deletion, long logStart)
      throws IOException;

  /** Returns {@code LEVEL TARGET MESSAGE}, or null if nothing is logged for a second. */
  static native String nextLogLine(boolean debug) throws IOException;

  /** Returns a line for each number: metric, labels, part, value and meaning, with tabs between. */
  static native String metrics() throws IOException;

  /** Kafka's metadata, flattened. Empty custom metadata is none. */
  static final class Segment {
    final String topicId;
    final String topic;
    final int partition;
    final String id;
    final long startOffset;
    final long endOffset;
    final int size;
    final long maxTimestamp;
    final int brokerId;
    final long eventTimestamp;
    final long[] epochsAndStarts;
    final byte[] customMetadata;
    final boolean noAborts;

    Segment(RemoteLogSegmentMetadata metadata) {
      TopicIdPartition owner = metadata.topicIdPartition();
      topicId = owner.topicId().toString();
      topic = owner.topicPartition().topic();
      partition = owner.topicPartition().partition();
      id = metadata.remoteLogSegmentId().id().toString();
      startOffset = metadata.startOffset();
      endOffset = metadata.endOffset();
      size = metadata.segmentSizeInBytes();
      maxTimestamp = metadata.maxTimestampMs();
      brokerId = metadata.brokerId();
      eventTimestamp = metadata.eventTimestampMs();
      epochsAndStarts =
          metadata.segmentLeaderEpochs().entrySet().stream()
              .flatMapToLong(entry -> LongStream.of(entry.getKey(), entry.getValue()))
              .toArray();
      customMetadata = metadata.customMetadata().map(custom -> custom.value()).orElse(new byte[0]);
      noAborts = KafkaApi.hasNoAborts(metadata);
    }
  }

  /** What is to be copied. An empty path is an index that the segment lacks. */
  static final class SegmentFiles {
    final String log;
    final String offsetIndex;
    final String timeIndex;
    final String producerSnapshot;
    final String transactionIndex;
    final byte[] leaderEpochs;

    SegmentFiles(LogSegmentData data) {
      log = data.logSegment().toString();
      offsetIndex = data.offsetIndex().toString();
      timeIndex = data.timeIndex().toString();
      producerSnapshot = data.producerSnapshotIndex().toString();
      transactionIndex = data.transactionIndex().map(Path::toString).orElse("");
      ByteBuffer epochs = data.leaderEpochIndex().duplicate();
      leaderEpochs = new byte[epochs.remaining()];
      epochs.get(leaderEpochs);
    }
  }

  /** The store says that the segment or index does not exist. */
  static final class NotFound extends IOException {
    private static final long serialVersionUID = 1;

    NotFound(String message) {
      super(message);
    }
  }

  /** The same call may succeed later. */
  static final class Retriable extends IOException {
    private static final long serialVersionUID = 1;

    Retriable(String message) {
      super(message);
    }
  }
}
