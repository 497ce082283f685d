package segue.kafka;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.util.List;
import java.util.stream.IntStream;

/**
 * The CPU time that a consumer, a broker's threads and the S3 model take, from Linux's accounts.
 */
final class CpuProfile {
  static final List<String> PARTS =
      List.of("consumer", "S3 model", "segue's threads", "remote readers", "rest of Kafka");

  /** Linux counts in hundredths of a second. */
  private static final double TICK_MILLIS = 10;

  private final Path broker;
  private final Path model;
  private final double[] before;

  CpuProfile(long brokerPid, long modelPid) throws IOException {
    broker = Path.of("/proc/" + brokerPid);
    model = Path.of("/proc/" + modelPid);
    before = read();
  }

  /** For each of {@link #PARTS}, since this was made. */
  List<Double> millis() throws IOException {
    double[] now = read();
    return IntStream.range(0, now.length).mapToObj(part -> now[part] - before[part]).toList();
  }

  private double[] read() throws IOException {
    double segue = 0;
    double readers = 0;
    for (Path thread : Host.files(broker.resolve("task"), "")) {
      try {
        String name = Files.readString(thread.resolve("comm"));
        segue += name.startsWith("segue") ? millis(thread) : 0;
        readers += name.startsWith("remote-log-read") ? millis(thread) : 0;
      } catch (NoSuchFileException ended) {
        // Its time counts for the rest.
      }
    }
    double rest = millis(broker) - segue - readers;
    return new double[] {millis(Path.of("/proc/self")), millis(model), segue, readers, rest};
  }

  private static double millis(Path task) throws IOException {
    String stat = Files.readString(task.resolve("stat"));
    String[] fields = stat.substring(stat.lastIndexOf(')') + 2).split(" ");
    return TICK_MILLIS * (Long.parseLong(fields[11]) + Long.parseLong(fields[12]));
  }
}
