package segue.kafka;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static segue.kafka.Checks.assertContains;

import java.io.DataInputStream;
import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import java.util.zip.ZipEntry;
import java.util.zip.ZipFile;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

/** The jar that is shipped. */
@Tag("release")
final class ReleaseIT {
  @ParameterizedTest
  @CsvSource({"x86_64, X86-64", "aarch64, AArch64"})
  void eachLibraryAsksForNoGlibcAbove217(String processor, String machine) throws Exception {
    Path library = Host.WORK.resolve(processor + ".so");
    try (ZipFile jar = new ZipFile(Host.JAR.toFile())) {
      ZipEntry entry = jar.getEntry("native/linux-" + processor + "/libsegue_kafka.so");
      Files.copy(jar.getInputStream(entry), library);
    }
    String dump = Host.run("readelf", "--file-header", "--version-info", "" + library).orFail();
    assertContains(dump, machine);
    List<Integer> minors =
        Pattern.compile("GLIBC_2\\.(\\d+)")
            .matcher(dump)
            .results()
            .map(found -> Integer.valueOf(found.group(1)))
            .toList();
    assertFalse(minors.isEmpty());
    assertTrue(minors.stream().allMatch(minor -> minor <= 17), minors::toString);
  }

  @Test
  void theJarHasOnlyItsOwnClassesAndTheyAreForJava11() throws Exception {
    try (ZipFile jar = new ZipFile(Host.JAR.toFile())) {
      List<? extends ZipEntry> classes =
          jar.stream().filter(entry -> entry.getName().endsWith(".class")).toList();
      assertFalse(classes.isEmpty());
      for (ZipEntry entry : classes) {
        assertTrue(entry.getName().startsWith("segue/kafka/"), entry.getName());
        assertEquals(55, (short) new DataInputStream(jar.getInputStream(entry)).readLong());
      }
    }
  }

  @ParameterizedTest
  @CsvSource({"java, amd64", "kafka-plugin/src/test/aarch64-java, aarch64"})
  void eachLibraryCopiesAndFetches(String java, String processor) throws Exception {
    String classPath = Host.JAR + File.pathSeparator + System.getProperty("java.class.path");
    Path store = Files.createTempDirectory(Host.WORK, processor);
    assertContains(
        Host.run(java, "-cp", classPath, RoundTrip.class.getName(), "" + store).orFail(),
        "fetched on " + processor);
  }

  /** Runs in a JVM of its own, with a folder and then with that folder served as S3. */
  static final class RoundTrip {
    private RoundTrip() {}

    public static void main(String[] arguments) throws Exception {
      Path store = Path.of(arguments[0]);
      Sample sample = Sample.in(store, "orders", true);
      try (RemoteStorageManager writer = new SegueRemoteStorageManager();
          RemoteStorageManager reader = new SegueRemoteStorageManager();
          StallingS3 s3 = new StallingS3(store, Integer.MAX_VALUE)) {
        writer.configure(Map.of("store", store.toString(), "compression.enabled", "true"));
        writer.copyLogSegmentData(sample.metadata(), sample.data());
        reader.configure(s3.settings("2m"));
        assertArrayEquals(
            sample.bytes(), reader.fetchLogSegment(sample.metadata(), 0).readAllBytes());
      }
      System.out.println("fetched on " + System.getProperty("os.arch"));
    }
  }
}
