package segue.kafka;

import java.lang.reflect.Method;
import java.util.List;
import java.util.Optional;
import org.apache.kafka.common.config.ConfigException;
import org.apache.kafka.common.utils.AppInfoParser;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;

/** What differs between the versions of Kafka's plugin interface. */
final class KafkaApi {
  private static final String RETRIABLE =
      "org.apache.kafka.server.log.remote.storage.RetriableRemoteStorageException";

  /** Kafka 4.0 added it. */
  private static final Optional<Method> NO_ABORTS =
      find(RemoteLogSegmentMetadata.class, "isTxnIdxEmpty");

  private KafkaApi() {}

  /**
   * Fails unless this Kafka has every method that {@link Native} calls. A missing one would end
   * Kafka's copy task with an {@link Error}, which Kafka does not log.
   */
  static void check() {
    require(
        RemoteLogSegmentMetadata.class,
        List.of(
            "topicIdPartition",
            "remoteLogSegmentId",
            "startOffset",
            "endOffset",
            "segmentSizeInBytes",
            "maxTimestampMs",
            "brokerId",
            "eventTimestampMs",
            "segmentLeaderEpochs",
            "customMetadata"));
    require(
        LogSegmentData.class,
        List.of(
            "logSegment",
            "offsetIndex",
            "timeIndex",
            "producerSnapshotIndex",
            "transactionIndex",
            "leaderEpochIndex"));
  }

  /** Whether the segment is known to have no aborted transactions. */
  static boolean hasNoAborts(RemoteLogSegmentMetadata metadata) {
    try {
      return NO_ABORTS.isPresent() && (Boolean) NO_ABORTS.get().invoke(metadata);
    } catch (ReflectiveOperationException e) {
      // It is only a hint, which saves a request.
      return false;
    }
  }

  /** The retriable kind of exception where Kafka has one, or else the general kind. */
  static RemoteStorageException retriable(Throwable failure) {
    try {
      return Class.forName(RETRIABLE)
          .asSubclass(RemoteStorageException.class)
          .getConstructor(String.class, Throwable.class)
          .newInstance(failure.getMessage(), failure);
    } catch (ReflectiveOperationException olderKafka) {
      return new RemoteStorageException(failure.getMessage(), failure);
    }
  }

  static String unsupported(String lacking) {
    return String.format(
        "segue cannot work with Kafka %s, which lacks %s. It supports Kafka 3.9 to 4.4",
        AppInfoParser.getVersion(), lacking);
  }

  private static void require(Class<?> type, List<String> methods) {
    for (String method : methods) {
      if (find(type, method).isEmpty()) {
        throw new ConfigException(unsupported(type.getSimpleName() + "." + method + "()"));
      }
    }
  }

  private static Optional<Method> find(Class<?> type, String method) {
    try {
      return Optional.of(type.getMethod(method));
    } catch (NoSuchMethodException e) {
      return Optional.empty();
    }
  }
}
