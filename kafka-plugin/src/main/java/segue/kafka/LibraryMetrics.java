package segue.kafka;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.stream.Collectors;
import segue.kafka.Bean.Reading;

/**
 * The Rust library's metrics, summed over all its storage managers. Each series is an MBean of
 * {@code type=StorageMetrics}, and also an attribute of {@code type=Metrics}.
 */
final class LibraryMetrics {
  private static final String FLAT = "type=Metrics";

  private LibraryMetrics() {}

  static void register() {
    Bean.registerFirst(FLAT, () -> read().get(FLAT));
    for (String bean : read().keySet()) {
      if (!bean.equals(FLAT)) {
        Bean.register(bean, () -> read().get(bean));
      }
    }
  }

  /** The attributes of each MBean. */
  private static Map<String, Map<String, Reading>> read() {
    Map<String, Map<String, Reading>> beans = new LinkedHashMap<>();
    try {
      Native.metrics().lines().forEach(line -> add(beans, line.split("\t", 5)));
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
    return beans;
  }

  private static void add(Map<String, Map<String, Reading>> beans, String[] fields) {
    String metric = fields[0];
    String labels = fields[1].isEmpty() ? "" : "," + fields[1];
    String part = fields[2];
    Reading reading = new Reading(Double.parseDouble(fields[3]), fields[4]);

    boolean histogram = !part.equals("counter") && !part.equals("gauge");
    String flat = metric + labels.replaceAll(",\\w+=", ".") + (histogram ? "." + part : "");
    beans.computeIfAbsent(FLAT, name -> new LinkedHashMap<>()).put(flat, reading);

    String bucket = part.startsWith("le_") ? "," + part.replace('_', '=') : "";
    String bean = "type=StorageMetrics,name=" + camelCase(metric) + labels + bucket;
    String attribute = part.equals("gauge") ? "Value" : part.equals("sum") ? "Sum" : "Count";
    beans.computeIfAbsent(bean, name -> new LinkedHashMap<>()).put(attribute, reading);
  }

  /** {@code segue_store_bytes_total} becomes {@code StoreBytes}. */
  private static String camelCase(String metric) {
    return Arrays.stream(metric.replaceAll("^segue_|_total$", "").split("_"))
        .map(word -> Character.toUpperCase(word.charAt(0)) + word.substring(1))
        .collect(Collectors.joining());
  }
}
