package segue.kafka;

import java.io.IOException;
import java.io.InputStream;
import java.lang.ref.Cleaner;
import java.lang.ref.Reference;
import java.util.Objects;
import org.slf4j.LoggerFactory;
import segue.kafka.TopicMetrics.Metric;

/**
 * The bytes of a fetch. Its native side is freed when it is closed, fails or is collected: Kafka
 * does not close a stream on every path. After a failure every read fails, so none looks like the
 * end.
 */
final class SegmentStream extends InputStream {
  private static final Cleaner CLEANER = Cleaner.create();

  private final long handle;
  private final TopicMetrics metrics;
  private final Cleaner.Cleanable cleanable;

  SegmentStream(long handle, TopicMetrics metrics) {
    this.handle = handle;
    this.metrics = metrics;
    this.cleanable = CLEANER.register(this, () -> free(handle));
  }

  @Override
  public int read() throws IOException {
    byte[] one = new byte[1];
    return read(one, 0, 1) < 0 ? -1 : Byte.toUnsignedInt(one[0]);
  }

  @Override
  public int read(byte[] buffer, int offset, int length) throws IOException {
    Objects.checkFromIndexSize(offset, length, buffer.length);
    long start = System.nanoTime();
    try {
      int count = length == 0 ? 0 : Native.read(handle, buffer, offset, length);
      metrics.add(Metric.FETCH_BYTES, Math.max(count, 0));
      return count;
    } catch (IOException e) {
      metrics.add(Metric.FETCH_ERRORS, 1);
      close();
      throw e;
    } finally {
      metrics.addFetchTime(start);
      Reference.reachabilityFence(this);
    }
  }

  @Override
  public void close() {
    cleanable.clean();
  }

  private static void free(long handle) {
    try {
      Native.close(handle);
    } catch (IOException e) {
      LoggerFactory.getLogger(SegmentStream.class).error("Could not free a stream", e);
    }
  }
}
