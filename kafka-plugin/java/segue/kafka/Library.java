package segue.kafka;

import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.InvalidPathException;
import java.nio.file.Path;

/** Loads the Rust library from the jar, once for each class loader. */
final class Library {
  private static boolean loaded;

  private Library() {}

  /** Unpacks it into {@code folder}, or Java's temporary folder if that is empty. */
  static synchronized void load(String folder) throws IOException {
    if (loaded) {
      return;
    }
    String system = System.getProperty("os.name").replace(" ", "");
    String platform = system + "-" + System.getProperty("os.arch");
    String name = System.mapLibraryName("segue_kafka");
    try (InputStream packed = Library.class.getResourceAsStream(platform + "/" + name)) {
      if (packed == null) {
        throw new IOException(
            "this jar has no library for "
                + platform
                + ": run kafka-plugin/build on that platform");
      }
      link(packed, folder.isEmpty() ? System.getProperty("java.io.tmpdir") : folder, name);
    }
    Native.start();
    LogRelay.start();
    Metrics.register();
    loaded = true;
  }

  private static void link(InputStream packed, String folder, String name) throws IOException {
    try {
      Path parent = Path.of(folder).toAbsolutePath();
      if (!Files.isDirectory(parent)) {
        Files.createDirectories(parent);
      }
      // A new file that only this user can write, so nobody else chooses what is loaded.
      Path file = Files.createTempFile(parent, null, "-" + name);
      try {
        try (OutputStream out = Files.newOutputStream(file)) {
          packed.transferTo(out);
        }
        System.load(file.toString());
      } finally {
        Files.delete(file);
      }
    } catch (IOException | InvalidPathException e) {
      throw new IOException(
          "rsm.config.native.dir: cannot unpack the library into " + folder + ": " + e, e);
    } catch (UnsatisfiedLinkError e) {
      throw new IOException(
          ("cannot load the library: %s. If %s is mounted noexec, set rsm.config.native.dir to a"
               + " folder that is not; if the C library is too old, build the jar on this system")
              .formatted(e.getMessage(), folder),
          e);
    }
  }
}
