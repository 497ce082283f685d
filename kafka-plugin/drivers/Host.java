import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;

/** The run's folder, and the programs that it starts. The working folder is the repository's. */
final class Host {
  static final Path WORK = Path.of(System.getProperty("segue.work"));
  static final Path JAR = WORK.resolve("segue-kafka.jar");

  /** Longer than the scripts' own limits, whose messages say more. */
  private static final long LIMIT_SECONDS = 400;

  static {
    Thread reaper =
        new Thread(
            () -> ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly));
    Runtime.getRuntime().addShutdownHook(reaper);
  }

  record Outcome(int status, String out, String err) {
    String orFail() {
      Check.that(status == 0, "a command ended with status " + status + ":\n" + err);
      return out;
    }
  }

  private Host() {}

  static Outcome run(String... command) throws Exception {
    return run(Map.of(), List.of(command));
  }

  static Outcome run(Map<String, String> environment, List<String> command) throws Exception {
    Path out = WORK.resolve("command.out");
    Path err = WORK.resolve("command.err");
    ProcessBuilder builder = new ProcessBuilder(command);
    builder.environment().putAll(environment);
    Process process = builder.redirectOutput(out.toFile()).redirectError(err.toFile()).start();
    if (!process.waitFor(LIMIT_SECONDS, TimeUnit.SECONDS)) {
      process.destroyForcibly();
      throw new AssertionError(command + " did not end");
    }
    return new Outcome(process.exitValue(), Files.readString(out), Files.readString(err));
  }

  /** The files in a folder whose names end so, in order. */
  static List<Path> files(Path folder, String suffix) throws IOException {
    try (Stream<Path> files = Files.list(folder)) {
      return files.filter(file -> file.toString().endsWith(suffix)).sorted().toList();
    }
  }

  /** The offset that starts the name of a segment's file or object. */
  static long baseOffset(Path file) {
    return Long.parseLong(file.getFileName().toString().substring(0, 20));
  }
}
