import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.InputStream;
import java.io.InterruptedIOException;
import java.lang.management.ManagementFactory;
import java.net.URLClassLoader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;
import javax.management.MBeanAttributeInfo;
import javax.management.MBeanServer;
import javax.management.ObjectName;
import org.apache.kafka.common.config.ConfigException;
import org.apache.kafka.common.utils.ChildFirstClassLoader;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.apache.kafka.server.log.remote.storage.RetriableRemoteStorageException;
import segue.kafka.SegueRemoteStorageManager;

/** The plugin's class, called as Kafka calls it, with no broker. */
final class DirectTests {
  private static final Path STORE = Host.WORK.resolve("folder-store");
  private static final Map<String, String> FOLDER = Map.of("store", STORE.toString());
  private static final MBeanServer JMX = ManagementFactory.getPlatformMBeanServer();
  private static final String MBEAN = "segue.kafka:type=Metrics";

  /** Past the manifest and the indexes, and well inside the log. */
  private static final int STALL = 1 << 20;

  private DirectTests() {}

  public static void aSegmentAndEveryIndexRoundTrip() throws Exception {
    Sample sample = stored(true);
    try (RemoteStorageManager manager = open(FOLDER)) {
      checkWhole(manager, sample);
      try (InputStream in = manager.fetchLogSegment(sample.metadata(), 10, 19)) {
        Check.equal(Byte.toUnsignedInt(sample.bytes()[10]), in.read());
        Check.that(
            Arrays.equals(Arrays.copyOfRange(sample.bytes(), 11, 20), in.readAllBytes()),
            "wrong range");
        Check.equal(-1, in.read());
      }
      for (IndexType type : IndexType.values()) {
        Check.equal(
            type.name(),
            new String(manager.fetchIndex(sample.metadata(), type).readAllBytes(), UTF_8));
      }
    }
  }

  public static void badAndUnknownSettingsAreRefusedByName() throws Exception {
    checkRefused(Map.of(), "rsm.config.store");
    checkRefused(Map.of("store", "ftp://somewhere"), "rsm.config.store");
    checkRefused(Map.of("store", STORE.toString(), "memory", "1KiB"), "rsm.config.memory");
    checkRefused(Map.of("store", STORE.toString(), "prefetch", "far"), "rsm.config.prefetch");
    checkRefused(Map.of("store", "s3://b", "s3.endpoint", "nonsense"), "rsm.config.s3.endpoint");
    checkRefused(Map.of("store", STORE.toString(), "colour", "1"), "rsm.config.colour");
    checkRefused(
        Map.of("store", STORE.toString(), "encryption.enabled", "true"),
        "rsm.config.encryption.key.pair.id");
  }

  public static void onlyWhatIsAbsentIsNotFound() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    try (RemoteStorageManager manager = open(FOLDER)) {
      Check.fails(
          RemoteResourceNotFoundException.class,
          () -> manager.fetchIndex(segment, IndexType.TRANSACTION));
      Check.fails(RemoteStorageException.class, () -> manager.fetchLogSegment(segment, -1));
      Check.fails(RemoteStorageException.class, () -> manager.fetchLogSegment(segment, 5, 4));
      manager.deleteLogSegmentData(segment);
      manager.deleteLogSegmentData(segment);
      Check.fails(RemoteResourceNotFoundException.class, () -> manager.fetchLogSegment(segment, 0));
    }
  }

  public static void anOutageIsRetriableExceptInACopyWhichKafkaMustCleanUp() throws Exception {
    Sample sample = Sample.of("never-stored", true);
    RemoteLogSegmentMetadata segment = sample.metadata();
    try (StallingS3 s3 = new StallingS3(STORE, 0);
        RemoteStorageManager manager = open(s3.settings("300ms"))) {
      Class<? extends Exception> retriable = RetriableRemoteStorageException.class;
      Check.fails(retriable, () -> manager.fetchLogSegment(segment, 0));
      Check.fails(retriable, () -> manager.fetchIndex(segment, IndexType.TRANSACTION));
      Check.fails(retriable, () -> manager.deleteLogSegmentData(segment));
      Check.fails(
          RemoteStorageException.class, () -> manager.copyLogSegmentData(segment, sample.data()));
    }
  }

  public static void anInterruptFailsAFetchAndLeavesTheFlagSet() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    try (StallingS3 s3 = new StallingS3(STORE, 0);
        RemoteStorageManager manager = open(s3.settings("2m"))) {
      Thread.currentThread().interrupt();
      Exception failure =
          Check.fails(RemoteStorageException.class, () -> manager.fetchLogSegment(segment, 0));
      Check.that(Thread.interrupted(), "the flag was cleared");
      Check.equal(InterruptedIOException.class, failure.getCause().getClass());
    }
  }

  public static void anInterruptedStreamIsFreedAndNeverLooksEnded() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    try (StallingS3 s3 = new StallingS3(STORE, STALL);
        RemoteStorageManager manager = open(s3.settings("2m"))) {
      InputStream in = manager.fetchLogSegment(segment, 0);
      Thread.currentThread().interrupt();
      Check.fails(InterruptedIOException.class, () -> in.readAllBytes());
      Check.that(Thread.interrupted(), "the flag was cleared");
      Check.equal(0L, metric("segue_open_streams"));
      s3.release();
      Check.fails(IOException.class, () -> in.read());
    }
  }

  public static void aForgottenStreamIsFreedAfterGarbageCollection() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    try (RemoteStorageManager manager = open(FOLDER)) {
      InputStream[] held = {manager.fetchLogSegment(segment, 0)};
      Check.equal(1L, metric("segue_open_streams"));
      held[0] = null;
      Check.await(
          "the cleaner",
          () -> {
            System.gc();
            return metric("segue_open_streams") == 0;
          });
    }
  }

  public static void closingTwiceIsHarmlessAndFreesEverything() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    RemoteStorageManager manager = open(FOLDER);
    InputStream closed = manager.fetchLogSegment(segment, 0);
    InputStream left = manager.fetchLogSegment(segment, 0);
    closed.close();
    closed.close();
    Check.fails(IOException.class, () -> closed.read());
    manager.close();
    manager.close();
    Check.fails(IOException.class, () -> left.read());
    Check.fails(RemoteStorageException.class, () -> manager.fetchLogSegment(segment, 0));
    Check.await("the memory", () -> metric("segue_open_streams") + metric("segue_held_bytes") == 0);
  }

  public static void closingUnderAWaitingReadIsHarmless() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    try (StallingS3 s3 = new StallingS3(STORE, STALL)) {
      RemoteStorageManager manager = open(s3.settings("2m"));
      InputStream in = manager.fetchLogSegment(segment, 0);
      in.skipNBytes(STALL);
      FutureTask<byte[]> read = new FutureTask<>(() -> in.readAllBytes());
      Thread reader = new Thread(read);
      reader.start();
      Check.await(
          "the read to wait",
          () ->
              Arrays.stream(reader.getStackTrace())
                  .anyMatch(frame -> frame.getClassName().equals("segue.kafka.Native")));
      in.close();
      manager.close();
      s3.release();
      Exception failure = Check.fails(ExecutionException.class, () -> read.get());
      Check.equal(IOException.class, failure.getCause().getClass());
      Check.equal(0L, metric("segue_open_streams"));
    }
  }

  public static void aPanicIsAnExceptionAndTheManagerGoesOn() throws Exception {
    Sample sample = stored(false);
    // A debug build of the library panics at this name.
    RemoteLogSegmentMetadata poison = Sample.of("__segue_panic", false).metadata();
    try (RemoteStorageManager manager = open(FOLDER)) {
      Check.Action[] calls = {
        () -> manager.copyLogSegmentData(poison, sample.data()),
        () -> manager.fetchLogSegment(poison, 0),
        () -> manager.fetchIndex(poison, IndexType.OFFSET),
        () -> manager.deleteLogSegmentData(poison)
      };
      for (Check.Action call : calls) {
        Check.contains(Check.fails(RemoteStorageException.class, call).getMessage(), "panicked");
      }
      checkWhole(manager, sample);
    }
  }

  public static void metricsAreInJmx() throws Exception {
    Sample sample = stored(false);
    try (RemoteStorageManager manager = open(FOLDER)) {
      checkWhole(manager, sample);
      Check.that(metric("segue_store_bytes_total.up") >= sample.bytes().length, "too few bytes up");
      Check.that(metric("segue_held_bytes") > 0, "nothing is held");
      Check.that(metric("segue_read_wait_seconds.seek.count") > 0, "no wait was recorded");
      for (MBeanAttributeInfo info : JMX.getMBeanInfo(new ObjectName(MBEAN)).getAttributes()) {
        Check.that(!info.getDescription().isEmpty(), info.getName() + " has no description");
      }
    }
  }

  public static void managersAndClassLoadersAreIndependent() throws Exception {
    Sample sample = stored(false);
    ClassLoader parent = DirectTests.class.getClassLoader();
    try (URLClassLoader loader = new ChildFirstClassLoader(Host.JAR.toString(), parent);
        RemoteStorageManager first = open(FOLDER);
        RemoteStorageManager apart =
            loader
                .loadClass(SegueRemoteStorageManager.class.getName())
                .asSubclass(RemoteStorageManager.class)
                .getConstructor()
                .newInstance()) {
      Path file = Files.createTempFile(Host.WORK, "not-a-folder", null);
      Map<String, String> bad = Map.of("store", STORE.toString(), "native.dir", file.toString());
      Check.contains(
          Check.fails(ConfigException.class, () -> apart.configure(bad)).getMessage(),
          "rsm.config.native.dir");
      apart.configure(FOLDER);
      open(FOLDER).close();
      checkWhole(first, sample);
      checkWhole(apart, sample);
      Check.fails(
          RemoteResourceNotFoundException.class,
          () -> apart.fetchIndex(sample.metadata(), IndexType.TRANSACTION));
      Check.that(JMX.isRegistered(new ObjectName(MBEAN + ",copy=2")), "the copy has no metrics");
    }
  }

  static RemoteStorageManager open(Map<String, String> settings) {
    Map<String, Object> all = new HashMap<>(settings);
    all.put("broker.id", 1);
    RemoteStorageManager manager = new SegueRemoteStorageManager();
    manager.configure(all);
    return manager;
  }

  private static Sample stored(boolean aborts) throws Exception {
    Sample sample = Sample.of("orders", aborts);
    try (RemoteStorageManager manager = open(FOLDER)) {
      manager.copyLogSegmentData(sample.metadata(), sample.data());
    }
    return sample;
  }

  static void checkWhole(RemoteStorageManager manager, Sample sample) throws Exception {
    try (InputStream in = manager.fetchLogSegment(sample.metadata(), 0)) {
      Check.that(Arrays.equals(sample.bytes(), in.readAllBytes()), "the bytes differ");
    }
  }

  private static void checkRefused(Map<String, String> settings, String name) {
    Check.contains(Check.fails(ConfigException.class, () -> open(settings)).getMessage(), name);
  }

  static long metric(String name) throws Exception {
    return ((Double) JMX.getAttribute(new ObjectName(MBEAN), name)).longValue();
  }
}
