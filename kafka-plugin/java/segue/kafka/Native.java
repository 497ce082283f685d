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

  /** Returns the segment's custom metadata, or null. */
  static native byte[] copy(long storage, Segment segment, SegmentFiles files) throws IOException;

  /** Opens a stream. The inclusive {@code end} counts only if {@code bounded}. */
  static native long fetch(long storage, Segment segment, int start, boolean bounded, int end)
      throws IOException;

  static native int read(long stream, byte[] buffer, int offset, int length) throws IOException;

  static native byte[] fetchIndex(long storage, Segment segment, String type) throws IOException;

  static native void delete(long storage, Segment segment) throws IOException;

  /** Returns {@code LEVEL TARGET MESSAGE}, or null if nothing is logged for a second. */
  static native String nextLogLine(boolean debug) throws IOException;

  /** Returns a line for each metric: its name, value and meaning, with tabs between. */
  static native String metrics() throws IOException;

  /** Kafka's metadata, flattened. Empty custom metadata is none. */
  record Segment(
      String topicId,
      String topic,
      int partition,
      String id,
      long startOffset,
      long endOffset,
      int size,
      long maxTimestamp,
      int brokerId,
      long eventTimestamp,
      long[] epochsAndStarts,
      byte[] customMetadata,
      boolean noAborts) {

    static Segment of(RemoteLogSegmentMetadata metadata) {
      TopicIdPartition partition = metadata.topicIdPartition();
      return new Segment(
          partition.topicId().toString(),
          partition.topic(),
          partition.partition(),
          metadata.remoteLogSegmentId().id().toString(),
          metadata.startOffset(),
          metadata.endOffset(),
          metadata.segmentSizeInBytes(),
          metadata.maxTimestampMs(),
          metadata.brokerId(),
          metadata.eventTimestampMs(),
          metadata.segmentLeaderEpochs().entrySet().stream()
              .flatMapToLong(
                  entry -> LongStream.of(entry.getKey().longValue(), entry.getValue().longValue()))
              .toArray(),
          metadata.customMetadata().map(custom -> custom.value()).orElse(new byte[0]),
          metadata.isTxnIdxEmpty());
    }
  }

  /** What is to be copied. An empty path is an index that the segment lacks. */
  record SegmentFiles(
      String log,
      String offsetIndex,
      String timeIndex,
      String producerSnapshot,
      String transactionIndex,
      byte[] leaderEpochs) {

    static SegmentFiles of(LogSegmentData data) {
      ByteBuffer epochs = data.leaderEpochIndex().duplicate();
      byte[] leaderEpochs = new byte[epochs.remaining()];
      epochs.get(leaderEpochs);
      return new SegmentFiles(
          data.logSegment().toString(),
          data.offsetIndex().toString(),
          data.timeIndex().toString(),
          data.producerSnapshotIndex().toString(),
          data.transactionIndex().map(Path::toString).orElse(""),
          leaderEpochs);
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
