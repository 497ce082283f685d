package segue.kafka;

import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigException;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata.CustomMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import org.slf4j.LoggerFactory;
import segue.kafka.Native.Segment;
import segue.kafka.Native.SegmentFiles;
import segue.kafka.TopicMetrics.Metric;

/** Kafka's tiered storage on segue, which prefetches across segment borders. It is thread-safe. */
public final class SegueRemoteStorageManager implements RemoteStorageManager {
  private interface Call<T> {
    T run(long storage, Segment segment) throws IOException;
  }

  private static final Duration WATCH_INTERVAL = Duration.ofSeconds(1);

  /** 0 before {@link #configure} and after {@link #close}. */
  private volatile long storage;

  private volatile boolean isObserved;

  private volatile Broker broker;

  /** Kafka calls this, and then {@link #configure}. */
  public SegueRemoteStorageManager() {}

  @Override
  public synchronized void configure(Map<String, ?> settings) {
    KafkaApi.check();
    int topics = topicLimit(settings.get("jmx.max.topics"));
    List<String> flat = new ArrayList<>();
    for (String name : settings.keySet()) {
      flat.add(name);
      flat.add(Objects.toString(settings.get(name), ""));
    }
    if (settings.containsKey("storage.backend.class")) {
      flat.addAll(List.of("jvm.trust.store", TrustStore.asPem()));
    }
    try {
      Library.load(Objects.toString(settings.get("native.dir"), "").strip());
      long opened = Native.open(flat.toArray(new String[0]));
      close();
      broker = new Broker(settings.get("broker.id"));
      storage = opened;
      Thread watcher = new Thread(() -> watch(opened), "segue-watch");
      watcher.setDaemon(true);
      watcher.start();
      TopicMetrics.setLimit(topics);
    } catch (IOException e) {
      throw new ConfigException(e.getMessage());
    }
  }

  @Override
  public Optional<CustomMetadata> copyLogSegmentData(
      RemoteLogSegmentMetadata metadata, LogSegmentData data) throws RemoteStorageException {
    TopicMetrics metrics = metricsOf(metadata);
    metrics.add(Metric.COPY_REQUESTS, 1);
    try {
      byte[] custom =
          call(
              metadata,
              (handle, segment) ->
                  Native.copy(handle, segment, new SegmentFiles(data), logStart(handle, metadata)));
      metrics.add(Metric.COPY_BYTES, metadata.segmentSizeInBytes());
      return Optional.ofNullable(custom).map(CustomMetadata::new);
    } catch (IOException e) {
      metrics.add(Metric.COPY_ERRORS, 1);
      // Never the retriable kind, after which Kafka may leave a half-made copy in the store.
      throw new RemoteStorageException(e.getMessage(), e);
    }
  }

  @Override
  public InputStream fetchLogSegment(RemoteLogSegmentMetadata metadata, int start)
      throws RemoteStorageException {
    return open(metadata, start, false, 0);
  }

  @Override
  public InputStream fetchLogSegment(RemoteLogSegmentMetadata metadata, int start, int end)
      throws RemoteStorageException {
    return open(metadata, start, true, end);
  }

  @Override
  public InputStream fetchIndex(RemoteLogSegmentMetadata metadata, IndexType type)
      throws RemoteStorageException {
    // Most segments have no transaction index.
    boolean optional = type == IndexType.TRANSACTION;
    Call<byte[]> fetch = (handle, segment) -> Native.fetchIndex(handle, segment, type.name());
    return new ByteArrayInputStream(fetch(metadata, metricsOf(metadata), optional, fetch));
  }

  @Override
  public void deleteLogSegmentData(RemoteLogSegmentMetadata metadata)
      throws RemoteStorageException {
    TopicMetrics metrics = metricsOf(metadata);
    metrics.add(Metric.DELETE_REQUESTS, 1);
    try {
      call(
          metadata,
          (handle, segment) -> {
            String why = Broker.deletion();
            // A deleted topic has no log start, and its segments are deleted on the metadata
            // thread.
            boolean needsStart = why.equals("SEGMENT") || !isObserved;
            Native.delete(handle, segment, why, needsStart ? logStart(handle, metadata) : -1);
            return null;
          });
    } catch (IOException e) {
      metrics.add(Metric.DELETE_ERRORS, 1);
      throw translate(e);
    }
  }

  /** Closes its streams too. Its threads and memory go when the last call in progress ends. */
  @Override
  public synchronized void close() throws IOException {
    long handle = storage;
    storage = 0;
    if (handle != 0) {
      Native.close(handle);
    }
  }

  /** Tells the library what the broker knows, until the storage is closed. */
  private void watch(long handle) {
    while (storage == handle) {
      try {
        observe(handle);
      } catch (IOException | RuntimeException e) {
        if (storage == handle) {
          LoggerFactory.getLogger(Broker.class).warn("Could not read the broker's state", e);
        }
      }
      LockSupport.parkNanos(WATCH_INTERVAL.toNanos());
    }
  }

  private void observe(long handle) throws IOException {
    Native.observe(handle, broker.describe());
    isObserved = true;
  }

  /** Also makes sure that the library knows the cluster before its first write. */
  private long logStart(long handle, RemoteLogSegmentMetadata metadata) throws IOException {
    TopicPartition partition = metadata.topicIdPartition().topicPartition();
    if (broker.logStart(partition) < 0) {
      observe(handle);
    }
    return broker.logStart(partition);
  }

  private InputStream open(RemoteLogSegmentMetadata metadata, int start, boolean bounded, int end)
      throws RemoteStorageException {
    TopicMetrics metrics = metricsOf(metadata);
    Call<Long> fetch = (handle, segment) -> Native.fetch(handle, segment, start, bounded, end);
    return new SegmentStream(fetch(metadata, metrics, false, fetch), metrics);
  }

  /** Makes and counts a fetch. If what it asks for is {@code optional}, not-found is no error. */
  private <T> T fetch(
      RemoteLogSegmentMetadata metadata, TopicMetrics metrics, boolean optional, Call<T> fetch)
      throws RemoteStorageException {
    long start = System.nanoTime();
    metrics.add(Metric.FETCH_REQUESTS, 1);
    try {
      return call(metadata, fetch);
    } catch (IOException e) {
      metrics.add(Metric.FETCH_ERRORS, optional && e instanceof Native.NotFound ? 0 : 1);
      throw translate(e);
    } finally {
      metrics.addFetchTime(start);
    }
  }

  private <T> T call(RemoteLogSegmentMetadata metadata, Call<T> call) throws IOException {
    long handle = storage;
    if (handle == 0) {
      throw new IOException("the storage manager is closed, or was never configured");
    }
    try {
      return call.run(handle, new Segment(metadata));
    } catch (LinkageError e) {
      // Kafka logs an exception, but an error would end its task in silence.
      throw new IOException(KafkaApi.unsupported(e.getMessage()), e);
    }
  }

  private static TopicMetrics metricsOf(RemoteLogSegmentMetadata metadata) {
    return TopicMetrics.of(metadata.topicIdPartition().topicPartition().topic());
  }

  private static int topicLimit(Object setting) {
    String text = Objects.toString(setting, String.valueOf(TopicMetrics.DEFAULT_LIMIT)).strip();
    if (!text.matches("\\d{1,9}")) {
      throw new ConfigException(
          "rsm.config.jmx.max.topics: \"" + text + "\" is not a number of topics, such as 100");
    }
    return Integer.parseInt(text);
  }

  private static RemoteStorageException translate(IOException failure) {
    if (failure instanceof Native.NotFound) {
      return new RemoteResourceNotFoundException(failure.getMessage(), failure);
    }
    if (failure instanceof Native.Retriable) {
      return KafkaApi.retriable(failure);
    }
    return new RemoteStorageException(failure.getMessage(), failure);
  }
}
