package segue.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.TreeMap;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;

/** The run's folder, and the programs that it starts. The working folder is the repository's. */
public final class Host {
  private static final Path TARGET = Path.of(System.getProperty("segue.target")).normalize();

  /** Logs and data stay here until the next run. */
  public static final Path WORK = TARGET.resolve("kafka-plugin/work");

  /** Copies, so that a build in the meantime changes nothing under a broker. */
  static final Path JAR = WORK.resolve("segue-kafka.jar");

  public static final Path SEGUE = WORK.resolve("segue");

  private static final long LIMIT_SECONDS = 400;
  private static final Set<Integer> PORTS = new HashSet<>();
  private static final HttpClient HTTP =
      HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

  static {
    Thread reaper =
        new Thread(
            () -> ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly));
    Runtime.getRuntime().addShutdownHook(reaper);
    try {
      delete(WORK);
      Files.createDirectories(WORK);
      Files.copy(TARGET.resolve("kafka-plugin/maven/segue-kafka.jar"), JAR);
      Path command = TARGET.resolve(System.getProperty("segue.profile", "debug")).resolve("segue");
      if (Files.exists(command)) {
        Files.copy(command, SEGUE);
      }
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }

  public record Outcome(int status, String out, String err) {
    public String orFail() {
      assertEquals(0, status, () -> "a command failed:\n" + Checks.tail(out + err));
      return out;
    }
  }

  private Host() {}

  public static Outcome run(String... command) throws Exception {
    return run(Map.of(), List.of(command));
  }

  static Outcome run(Map<String, String> environment, List<String> command) throws Exception {
    Path out = Files.createTempFile(WORK, "command", ".out");
    Path err = Files.createTempFile(WORK, "command", ".err");
    ProcessBuilder builder = new ProcessBuilder(command);
    builder.environment().putAll(environment);
    Process process = builder.redirectOutput(out.toFile()).redirectError(err.toFile()).start();
    if (!process.waitFor(LIMIT_SECONDS, TimeUnit.SECONDS)) {
      process.destroyForcibly();
      throw new AssertionError(command + " did not end");
    }
    Outcome outcome =
        new Outcome(process.exitValue(), Files.readString(out), Files.readString(err));
    Files.delete(out);
    Files.delete(err);
    return outcome;
  }

  /** Runs the command line. An {@code s3://} store is LocalStack's. */
  public static Outcome segue(Object... arguments) throws Exception {
    List<String> command = new ArrayList<>(List.of(SEGUE.toString()));
    Stream.of(arguments).map(Object::toString).forEach(command::add);
    String endpoint = System.getenv().getOrDefault("SEGUE_TEST_LOCALSTACK", "http://127.0.0.1:0");
    return run(Map.of("AWS_ENDPOINT_URL", endpoint), command);
  }

  static HttpResponse<String> get(String url) throws Exception {
    HttpRequest request = HttpRequest.newBuilder(URI.create(url)).timeout(Checks.TIMEOUT).build();
    return HTTP.send(request, HttpResponse.BodyHandlers.ofString());
  }

  /** From below the ephemeral range, where no outgoing connection can take it during a restart. */
  static synchronized int freePort() {
    while (true) {
      int port = new Random().nextInt(20000, 32000);
      try (ServerSocket probe = new ServerSocket(port, 1, InetAddress.getLoopbackAddress())) {
        if (PORTS.add(port)) {
          return probe.getLocalPort();
        }
      } catch (IOException taken) {
        PORTS.add(port);
      }
    }
  }

  /** The files in a folder whose names end so, in order. */
  static List<Path> files(Path folder, String suffix) throws IOException {
    try (Stream<Path> files = Files.list(folder)) {
      return files.filter(file -> file.toString().endsWith(suffix)).sorted().toList();
    }
  }

  /** The digest and time of change of every file below a folder. */
  static Map<Path, String> contents(Path folder) throws Exception {
    return contents(folder, ".*");
  }

  /** The same of those whose paths match. */
  static Map<Path, String> contents(Path folder, String pattern) throws Exception {
    Map<Path, String> contents = new TreeMap<>();
    try (Stream<Path> files = Files.walk(folder)) {
      for (Path file :
          files.filter(f -> f.toString().matches(pattern) && Files.isRegularFile(f)).toList()) {
        byte[] digest = MessageDigest.getInstance("SHA-256").digest(Files.readAllBytes(file));
        contents.put(file, HexFormat.of().formatHex(digest) + Files.getLastModifiedTime(file));
      }
    }
    return contents;
  }

  static void delete(Path folder) throws IOException {
    if (Files.exists(folder)) {
      try (Stream<Path> files = Files.walk(folder)) {
        for (Path file : files.sorted(java.util.Comparator.reverseOrder()).toList()) {
          Files.delete(file);
        }
      }
    }
  }

  /** The offset that starts the name of a segment's file or object. */
  static long baseOffset(Path file) {
    return Long.parseLong(file.getFileName().toString().substring(0, 20));
  }
}
