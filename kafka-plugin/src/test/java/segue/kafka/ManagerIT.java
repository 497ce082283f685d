package segue.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrowsExactly;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static segue.kafka.Checks.assertContains;
import static segue.kafka.Checks.await;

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
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;

/** The plugin's class, called as Kafka calls it, with no broker. */
@Tag("manager")
final class ManagerIT {
  private static final Path STORE = Host.WORK.resolve("folder-store");
  private static final Map<String, String> FOLDER = Map.of("store", STORE.toString());
  private static final MBeanServer JMX = ManagementFactory.getPlatformMBeanServer();
  private static final String MBEAN = "segue.kafka:type=Metrics";

  /** Past the manifest and the indexes, and well inside the log. */
  private static final int STALL = 1 << 20;

  /** A failed test of interrupts must not fail the next. */
  @AfterEach
  void clearInterrupt() {
    Thread.interrupted();
  }

  @Test
  void aSegmentAndEveryIndexRoundTrip() throws Exception {
    Sample sample = stored(true);
    try (RemoteStorageManager manager = open(FOLDER)) {
      checkWhole(manager, sample);
      try (InputStream in = manager.fetchLogSegment(sample.metadata(), 10, 19)) {
        assertEquals(Byte.toUnsignedInt(sample.bytes()[10]), in.read());
        assertTrue(
            Arrays.equals(Arrays.copyOfRange(sample.bytes(), 11, 20), in.readAllBytes()),
            "wrong range");
        assertEquals(-1, in.read());
      }
      for (IndexType type : IndexType.values()) {
        assertEquals(
            type.name(),
            new String(manager.fetchIndex(sample.metadata(), type).readAllBytes(), UTF_8));
      }
    }
  }

  @Test
  void badAndUnknownSettingsAreRefusedByName() throws Exception {
    checkRefused(Map.of(), "rsm.config.store");
    checkRefused(Map.of("store", "ftp://somewhere"), "rsm.config.store");
    checkRefused(Map.of("store", STORE.toString(), "memory", "1KiB"), "rsm.config.memory");
    checkRefused(Map.of("store", STORE.toString(), "prefetch", "far"), "rsm.config.prefetch");
    checkRefused(Map.of("store", "s3://b", "s3.endpoint", "nonsense"), "rsm.config.s3.endpoint");
    checkRefused(Map.of("store", STORE.toString(), "colour", "1"), "rsm.config.colour");
    checkRefused(Map.of("store", STORE.toString(), "read.only", "1"), "rsm.config.read.only");
    checkRefused(
        Map.of("store", STORE.toString(), "jmx.max.topics", "-1"), "rsm.config.jmx.max.topics");
    checkRefused(
        Map.of("store", STORE.toString(), "encryption.enabled", "true"),
        "rsm.config.encryption.key.pair.id");
  }

  @Test
  void onlyWhatIsAbsentIsNotFound() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    try (RemoteStorageManager manager = open(FOLDER)) {
      assertThrowsExactly(
          RemoteResourceNotFoundException.class,
          () -> manager.fetchIndex(segment, IndexType.TRANSACTION));
      assertThrowsExactly(RemoteStorageException.class, () -> manager.fetchLogSegment(segment, -1));
      assertThrowsExactly(
          RemoteStorageException.class, () -> manager.fetchLogSegment(segment, 5, 4));
      manager.deleteLogSegmentData(segment);
      manager.deleteLogSegmentData(segment);
      assertThrowsExactly(
          RemoteResourceNotFoundException.class, () -> manager.fetchLogSegment(segment, 0));
    }
  }

  @Test
  void anOutageIsRetriableExceptInACopyWhichKafkaMustCleanUp() throws Exception {
    Sample sample = Sample.of("never-stored", true);
    RemoteLogSegmentMetadata segment = sample.metadata();
    try (StallingS3 s3 = new StallingS3(STORE, 0);
        RemoteStorageManager manager = open(s3.settings("300ms"))) {
      Class<? extends Exception> retriable = RetriableRemoteStorageException.class;
      assertThrowsExactly(retriable, () -> manager.fetchLogSegment(segment, 0));
      assertThrowsExactly(retriable, () -> manager.fetchIndex(segment, IndexType.TRANSACTION));
      assertThrowsExactly(retriable, () -> manager.deleteLogSegmentData(segment));
      assertThrowsExactly(
          RemoteStorageException.class, () -> manager.copyLogSegmentData(segment, sample.data()));
    }
  }

  @Test
  void anInterruptFailsAFetchAndLeavesTheFlagSet() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    try (StallingS3 s3 = new StallingS3(STORE, 0);
        RemoteStorageManager manager = open(s3.settings("2m"))) {
      Thread.currentThread().interrupt();
      Exception failure =
          assertThrowsExactly(
              RemoteStorageException.class, () -> manager.fetchLogSegment(segment, 0));
      assertTrue(Thread.interrupted(), "the flag was cleared");
      assertEquals(InterruptedIOException.class, failure.getCause().getClass());
    }
  }

  @Test
  void anInterruptedStreamIsFreedAndNeverLooksEnded() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    try (StallingS3 s3 = new StallingS3(STORE, STALL);
        RemoteStorageManager manager = open(s3.settings("2m"))) {
      InputStream in = manager.fetchLogSegment(segment, 0);
      Thread.currentThread().interrupt();
      assertThrowsExactly(InterruptedIOException.class, () -> in.readAllBytes());
      assertTrue(Thread.interrupted(), "the flag was cleared");
      assertEquals(0L, metric("segue_open_streams"));
      s3.release();
      assertThrowsExactly(IOException.class, () -> in.read());
    }
  }

  @Test
  void aForgottenStreamIsFreedAfterGarbageCollection() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    try (RemoteStorageManager manager = open(FOLDER)) {
      InputStream[] held = {manager.fetchLogSegment(segment, 0)};
      assertEquals(1L, metric("segue_open_streams"));
      held[0] = null;
      await(
          "the cleaner",
          () -> {
            System.gc();
            return metric("segue_open_streams") == 0;
          });
    }
  }

  @Test
  void closingTwiceIsHarmlessAndFreesEverything() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    RemoteStorageManager manager = open(FOLDER);
    InputStream closed = manager.fetchLogSegment(segment, 0);
    InputStream left = manager.fetchLogSegment(segment, 0);
    closed.close();
    closed.close();
    assertThrowsExactly(IOException.class, () -> closed.read());
    manager.close();
    manager.close();
    assertThrowsExactly(IOException.class, () -> left.read());
    assertThrowsExactly(RemoteStorageException.class, () -> manager.fetchLogSegment(segment, 0));
    await("the memory", () -> metric("segue_open_streams") + metric("segue_held_bytes") == 0);
  }

  @Test
  void closingUnderAWaitingReadIsHarmless() throws Exception {
    RemoteLogSegmentMetadata segment = stored(false).metadata();
    try (StallingS3 s3 = new StallingS3(STORE, STALL)) {
      RemoteStorageManager manager = open(s3.settings("2m"));
      InputStream in = manager.fetchLogSegment(segment, 0);
      in.skipNBytes(STALL);
      FutureTask<byte[]> read = new FutureTask<>(() -> in.readAllBytes());
      Thread reader = new Thread(read);
      reader.start();
      await(
          "the read to wait",
          () ->
              Arrays.stream(reader.getStackTrace())
                  .anyMatch(frame -> frame.getClassName().equals("segue.kafka.Native")));
      in.close();
      manager.close();
      s3.release();
      Exception failure = assertThrowsExactly(ExecutionException.class, () -> read.get());
      assertEquals(IOException.class, failure.getCause().getClass());
      assertEquals(0L, metric("segue_open_streams"));
    }
  }

  @Test
  void aPanicIsAnExceptionAndTheManagerGoesOn() throws Exception {
    Sample sample = stored(false);
    // A debug build of the library panics at this name.
    RemoteLogSegmentMetadata poison = Sample.of("__segue_panic", false).metadata();
    try (RemoteStorageManager manager = open(FOLDER)) {
      Executable[] calls = {
        () -> manager.copyLogSegmentData(poison, sample.data()),
        () -> manager.fetchLogSegment(poison, 0),
        () -> manager.fetchIndex(poison, IndexType.OFFSET),
        () -> manager.deleteLogSegmentData(poison)
      };
      for (Executable call : calls) {
        assertContains(
            assertThrowsExactly(RemoteStorageException.class, call).getMessage(), "panicked");
      }
      checkWhole(manager, sample);
    }
  }

  @Test
  void aReadOnlyManagerReadsAndSaysWhyItDoesNothingElse() throws Exception {
    Sample sample = stored(true);
    Sample other = Sample.of("orders", true);
    Map<Path, String> before = Host.contents(STORE);
    try (RemoteStorageManager manager =
        open(Map.of("store", STORE.toString(), "read.only", "true"))) {
      for (Executable call :
          new Executable[] {
            () -> manager.copyLogSegmentData(other.metadata(), other.data()),
            () -> manager.deleteLogSegmentData(sample.metadata())
          }) {
        assertContains(
            assertThrowsExactly(RemoteStorageException.class, call).getMessage(), "read-only");
      }
      checkWhole(manager, sample);
    }
    assertEquals(before, Host.contents(STORE));
  }

  @Test
  void aLibraryBesideTheJarMustBeThatJars() throws Exception {
    Path jar = Files.copy(Host.JAR, Files.createTempDirectory(Host.WORK, "old").resolve("a.jar"));
    Files.writeString(unpackBeside(jar), "an older library");
    try (URLClassLoader loader = loaderOf(jar);
        RemoteStorageManager manager = instantiate(loader)) {
      assertContains(
          assertThrowsExactly(ConfigException.class, () -> manager.configure(FOLDER)).getMessage(),
          "is not this jar's library");
    }
  }

  @Test
  void twoClassLoadersCanUseAJarThatHasItsLibraryBesideIt() throws Exception {
    Path jar = Files.copy(Host.JAR, Files.createTempDirectory(Host.WORK, "two").resolve("a.jar"));
    unpackBeside(jar);
    Sample sample = stored(false);
    for (int copy = 0; copy < 2; copy++) {
      try (RemoteStorageManager manager = instantiate(loaderOf(jar))) {
        manager.configure(FOLDER);
        checkWhole(manager, sample);
      }
    }
  }

  @Test
  void managersAndClassLoadersAreIndependent() throws Exception {
    Sample sample = stored(false);
    try (URLClassLoader loader = loaderOf(Host.JAR);
        RemoteStorageManager first = open(FOLDER);
        RemoteStorageManager apart = instantiate(loader)) {
      Path file = Files.createTempFile(Host.WORK, "not-a-folder", null);
      Map<String, String> bad = Map.of("store", STORE.toString(), "native.dir", file.toString());
      assertContains(
          assertThrowsExactly(ConfigException.class, () -> apart.configure(bad)).getMessage(),
          "rsm.config.native.dir");
      apart.configure(FOLDER);
      open(FOLDER).close();
      checkWhole(first, sample);
      checkWhole(apart, sample);
      assertThrowsExactly(
          RemoteResourceNotFoundException.class,
          () -> apart.fetchIndex(sample.metadata(), IndexType.TRANSACTION));
      assertTrue(JMX.isRegistered(new ObjectName(MBEAN + ",copy=2")), "the copy has no metrics");
    }
  }

  /** Unpacks the jar's folder {@code native} beside it, and returns the first library there. */
  static Path unpackBeside(Path jar) throws Exception {
    Host.run("sh", "-c", "cd \"$0\" && jar xf \"$1\" native", "" + jar.getParent(), "" + jar)
        .orFail();
    return Host.files(Host.files(jar.resolveSibling("native"), "").get(0), "").get(0);
  }

  private static URLClassLoader loaderOf(Path jar) {
    return new ChildFirstClassLoader(jar.toString(), ManagerIT.class.getClassLoader());
  }

  private static RemoteStorageManager instantiate(ClassLoader loader) throws Exception {
    return loader
        .loadClass(SegueRemoteStorageManager.class.getName())
        .asSubclass(RemoteStorageManager.class)
        .getConstructor()
        .newInstance();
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
      assertTrue(Arrays.equals(sample.bytes(), in.readAllBytes()), "the bytes differ");
    }
  }

  private static void checkRefused(Map<String, String> settings, String name) {
    assertContains(
        assertThrowsExactly(ConfigException.class, () -> open(settings)).getMessage(), name);
  }

  static long metric(String name) throws Exception {
    return ((Double) JMX.getAttribute(new ObjectName(MBEAN), name)).longValue();
  }
}
