package segue.kafka;

import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import org.apache.kafka.common.config.ConfigException;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata.CustomMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import segue.kafka.Native.Segment;
import segue.kafka.Native.SegmentFiles;

/** Kafka's tiered storage on segue, which prefetches across segment borders. It is thread-safe. */
public final class SegueRemoteStorageManager implements RemoteStorageManager {
  /** Looked up by name, since Kafka's earlier 4.x releases lack it. */
  private static final String RETRIABLE =
      "org.apache.kafka.server.log.remote.storage.RetriableRemoteStorageException";

  /** 0 before {@link #configure} and after {@link #close}. */
  private volatile long storage;

  /** Kafka calls this, and then {@link #configure}. */
  public SegueRemoteStorageManager() {}

  @Override
  public synchronized void configure(Map<String, ?> settings) {
    List<String> flat = new ArrayList<>();
    for (String name : settings.keySet()) {
      flat.add(name);
      flat.add(Objects.toString(settings.get(name), ""));
    }
    try {
      Library.load(Objects.toString(settings.get("native.dir"), "").strip());
      long opened = Native.open(flat.toArray(new String[0]));
      close();
      storage = opened;
    } catch (IOException e) {
      throw new ConfigException(e.getMessage());
    }
  }

  @Override
  public Optional<CustomMetadata> copyLogSegmentData(
      RemoteLogSegmentMetadata metadata, LogSegmentData data) throws RemoteStorageException {
    try {
      byte[] custom = Native.copy(storage(), Segment.of(metadata), SegmentFiles.of(data));
      return Optional.ofNullable(custom).map(CustomMetadata::new);
    } catch (IOException e) {
      // Never the retriable kind, after which Kafka may leave a half-made copy in the store.
      throw new RemoteStorageException(e.getMessage(), e);
    }
  }

  @Override
  public InputStream fetchLogSegment(RemoteLogSegmentMetadata metadata, int start)
      throws RemoteStorageException {
    return fetch(metadata, start, false, 0);
  }

  @Override
  public InputStream fetchLogSegment(RemoteLogSegmentMetadata metadata, int start, int end)
      throws RemoteStorageException {
    return fetch(metadata, start, true, end);
  }

  @Override
  public InputStream fetchIndex(RemoteLogSegmentMetadata metadata, IndexType type)
      throws RemoteStorageException {
    try {
      return new ByteArrayInputStream(
          Native.fetchIndex(storage(), Segment.of(metadata), type.name()));
    } catch (IOException e) {
      throw translate(e);
    }
  }

  @Override
  public void deleteLogSegmentData(RemoteLogSegmentMetadata metadata)
      throws RemoteStorageException {
    try {
      Native.delete(storage(), Segment.of(metadata));
    } catch (IOException e) {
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

  private InputStream fetch(RemoteLogSegmentMetadata metadata, int start, boolean bounded, int end)
      throws RemoteStorageException {
    try {
      return new SegmentStream(Native.fetch(storage(), Segment.of(metadata), start, bounded, end));
    } catch (IOException e) {
      throw translate(e);
    }
  }

  private long storage() throws IOException {
    long handle = storage;
    if (handle == 0) {
      throw new IOException("the storage manager is closed, or was never configured");
    }
    return handle;
  }

  private static RemoteStorageException translate(IOException failure) {
    if (failure instanceof Native.NotFound) {
      return new RemoteResourceNotFoundException(failure.getMessage(), failure);
    }
    if (failure instanceof Native.Retriable) {
      try {
        return Class.forName(RETRIABLE)
            .asSubclass(RemoteStorageException.class)
            .getConstructor(String.class, Throwable.class)
            .newInstance(failure.getMessage(), failure);
      } catch (ReflectiveOperationException olderKafka) {
        // The general exception is all that it knows.
      }
    }
    return new RemoteStorageException(failure.getMessage(), failure);
  }
}
