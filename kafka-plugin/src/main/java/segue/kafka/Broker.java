package segue.kafka;

import com.yammer.metrics.core.Gauge;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.stream.Collectors;
import javax.management.ObjectName;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.server.metrics.KafkaYammerMetrics;

/**
 * What the broker knows and does not tell its plugin. It comes from the registry behind the
 * broker's MBeans, which no setting filters.
 */
final class Broker {
  private final String nodeId;

  /** By the partition's name, as of the last {@link #describe}. */
  private volatile Map<String, Gauge<?>> logStarts = Map.of();

  Broker(Object nodeId) {
    this.nodeId = Objects.toString(nodeId, "-1");
  }

  /** Names and values in turn, for {@link Native#observe}. */
  String[] describe() {
    List<String> facts =
        new ArrayList<>(List.of("node.id", nodeId, "time", "" + System.currentTimeMillis()));
    Map<String, Gauge<?>> starts = new HashMap<>();
    Map<String, Gauge<?>> ends = new HashMap<>();
    List<String> led = new ArrayList<>();
    for (var metric : KafkaYammerMetrics.defaultRegistry().allMetrics().entrySet()) {
      String name = metric.getKey().getName();
      String bean = metric.getKey().getMBeanName();
      if (!(metric.getValue() instanceof Gauge)) {
        continue;
      }
      Gauge<?> gauge = (Gauge<?>) metric.getValue();
      if (name.equals("ClusterId") && gauge.value() != null) {
        facts.addAll(List.of("cluster.id", gauge.value().toString()));
      } else if (name.equals("LogDirectoryOffline")) {
        String folder = bean.substring(bean.indexOf("logDirectory=") + "logDirectory=".length());
        facts.addAll(
            List.of("log.dir", folder.startsWith("\"") ? ObjectName.unquote(folder) : folder));
      } else if (name.equals("LogStartOffset") && !bean.contains(",is-future=")) {
        starts.put(partitionIn(bean), gauge);
      } else if (name.equals("LogEndOffset") && !bean.contains(",is-future=")) {
        ends.put(partitionIn(bean), gauge);
      } else if (name.equals("ReplicasCount") && number(gauge) > 0) {
        led.add(partitionIn(bean));
      }
    }
    logStarts = starts;
    facts.add("led");
    facts.add(
        led.stream()
            .filter(name -> starts.containsKey(name) && ends.containsKey(name))
            .map(name -> name + " " + number(starts.get(name)) + " " + number(ends.get(name)))
            .collect(Collectors.joining("\n")));
    return facts.toArray(new String[0]);
  }

  /** The partition's log start at this moment, or -1 if the last description lacked it. */
  long logStart(TopicPartition partition) {
    Gauge<?> gauge = logStarts.get(partition.toString());
    return gauge == null ? -1 : number(gauge);
  }

  /**
   * Why Kafka is deleting a segment on this thread. Only its stack tells. If a later Kafka renames
   * these methods, each segment is deleted by itself, which is slow and safe.
   */
  static String deletion() {
    Set<String> callers =
        StackWalker.getInstance()
            .walk(
                frames ->
                    frames.map(StackWalker.StackFrame::getMethodName).collect(Collectors.toSet()));
    if (!callers.contains("deleteRemoteLogPartition")) {
      return "SEGMENT";
    }
    return callers.contains("applyDelta") ? "TOPIC" : "TIERING";
  }

  private static long number(Gauge<?> gauge) {
    return ((Number) gauge.value()).longValue();
  }

  private static String partitionIn(String bean) {
    return tag(bean, ",topic=") + "-" + tag(bean, ",partition=");
  }

  private static String tag(String bean, String label) {
    int start = bean.indexOf(label) + label.length();
    int end = bean.indexOf(',', start);
    return bean.substring(start, end < 0 ? bean.length() : end);
  }
}
