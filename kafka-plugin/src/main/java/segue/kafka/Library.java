package segue.kafka;

import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.JarURLConnection;
import java.net.URISyntaxException;
import java.net.URL;
import java.net.URLConnection;
import java.nio.file.Files;
import java.nio.file.InvalidPathException;
import java.nio.file.Path;
import java.util.Locale;
import java.util.zip.CRC32;
import java.util.zip.CheckedInputStream;

/**
 * Loads the Rust library, once for each class loader.
 *
 * <p>The jar has it as {@code native/PLATFORM/FILE}. A file at that path beside the jar is loaded
 * where it lies. Otherwise the jar's is unpacked, loaded and deleted.
 */
final class Library {
  private static final String NAME = System.mapLibraryName("segue_kafka");

  private static boolean loaded;

  private Library() {}

  /** If {@code folder} is not empty, the library is unpacked there, whatever is beside the jar. */
  static synchronized void load(String folder) throws IOException {
    if (loaded) {
      return;
    }
    String entry = "native/" + platform() + "/" + NAME;
    URL packed = Library.class.getResource("/" + entry);
    if (packed == null) {
      throw new IOException(
          "this jar has no library for " + platform() + ": run kafka-plugin/build --host there");
    }
    if (!folder.isEmpty() || !linkBesideJar(packed.openConnection(), entry)) {
      unpackAndLink(packed, folder.isEmpty() ? System.getProperty("java.io.tmpdir") : folder);
    }
    Native.start();
    LogRelay.start();
    LibraryMetrics.register();
    TopicMetrics.register();
    loaded = true;
  }

  /** As {@code uname -s} and {@code uname -m} name it. */
  private static String platform() {
    String system = System.getProperty("os.name").toLowerCase(Locale.ROOT);
    String processor = System.getProperty("os.arch").replace("amd64", "x86_64");
    return system.replace("mac os x", "darwin") + "-" + processor;
  }

  /** Returns false if there is none for this class loader. */
  private static boolean linkBesideJar(URLConnection packed, String entry) throws IOException {
    if (!(packed instanceof JarURLConnection)) {
      return false;
    }
    JarURLConnection jar = (JarURLConnection) packed;
    Path file;
    try {
      file = Path.of(jar.getJarFileURL().toURI()).resolveSibling(entry);
    } catch (URISyntaxException e) {
      throw new IOException("cannot tell where the jar is: " + e.getMessage(), e);
    }
    if (!Files.exists(file)) {
      return false;
    }
    // Nothing else checks that the native methods match, and a mismatch can crash the broker.
    if (checksum(file) != jar.getJarEntry().getCrc()) {
      throw new IOException(
          file + " is not this jar's library: replace it with " + entry + " from the jar");
    }
    try {
      System.load(file.toString());
    } catch (UnsatisfiedLinkError e) {
      // The JVM loads a file for one class loader only, so another needs a copy.
      if (String.valueOf(e.getMessage()).contains("already loaded in another")) {
        return false;
      }
      throw new IOException(
          "cannot load " + e.getMessage() + ". Its folder must not be mounted noexec", e);
    }
    return true;
  }

  private static long checksum(Path file) throws IOException {
    try (CheckedInputStream in = new CheckedInputStream(Files.newInputStream(file), new CRC32())) {
      in.transferTo(OutputStream.nullOutputStream());
      return in.getChecksum().getValue();
    }
  }

  private static void unpackAndLink(URL packed, String folder) throws IOException {
    String remedy =
        ". Put the jar's folder native/ beside the jar, or set rsm.config.native.dir to a folder"
            + " that is writable, has room and is not mounted noexec";
    try (InputStream in = packed.openStream()) {
      Path parent = Path.of(folder).toAbsolutePath();
      if (!Files.isDirectory(parent)) {
        Files.createDirectories(parent);
      }
      // A new file that only this user can write, so nobody else chooses what is loaded.
      Path file = Files.createTempFile(parent, null, "-" + NAME);
      try {
        try (OutputStream out = Files.newOutputStream(file)) {
          in.transferTo(out);
        }
        System.load(file.toString());
      } finally {
        Files.delete(file);
      }
    } catch (IOException | InvalidPathException e) {
      throw new IOException("cannot unpack the library into " + folder + ": " + e + remedy, e);
    } catch (UnsatisfiedLinkError e) {
      throw new IOException("cannot load the library: " + e.getMessage() + remedy, e);
    }
  }
}
