package segue.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.apache.kafka.common.IsolationLevel.READ_UNCOMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static segue.kafka.Checks.await;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.dataformat.yaml.YAMLMapper;
import java.net.URLEncoder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** The files in {@code kafka-plugin/monitoring}, with the real exporter and a real Prometheus. */
@Tag("monitoring")
final class MonitoringIT {
  private static final Path FILES = Path.of("kafka-plugin/monitoring").toAbsolutePath();
  private static final ObjectMapper JSON = new ObjectMapper();

  private final String prometheus = "127.0.0.1:" + Host.freePort();

  @Test
  void promtoolAcceptsTheAlertsAndTheyFireWhenTheyShould() throws Exception {
    Host.run("promtool", "check", "rules", "" + FILES.resolve("alerts.yml")).orFail();
    Host.run("promtool", "test", "rules", "kafka-plugin/src/test/resources/alerts-test.yml")
        .orFail();
  }

  @Test
  void everyQueryOfTheDashboardAndOfTheAlertsHasData() throws Exception {
    String exporter = "127.0.0.1:" + Host.freePort();
    Process server = startPrometheus(exporter);
    String store = Host.WORK.resolve("monitored-store").toString();
    try (Cluster cluster = Cluster.single("monitored", Map.of("store", store))) {
      String agent = cluster.kafka.exporter() + "=" + exporter;
      cluster.broker(1).jvmOptions.add("-javaagent:" + agent + ":" + FILES.resolve("exporter.yml"));
      cluster.start();
      await("a zero before any use", () -> query("segue_store_bytes_total == 0").size() == 2);
      assertEquals(0, query("segue_topic_fetch_bytes_total{topic='orders'}").size());

      Topic topic = new Topic(cluster, "orders", Topic.TIERED);
      topic.write(1500);
      topic.awaitTiered();
      // A rate needs a sample from before the reads.
      await("a scrape", () -> !query("segue_topic_fetch_requests_total{topic='orders'}").isEmpty());
      topic.checkRead(READ_UNCOMMITTED);
      await(
          "the topic",
          () -> query("segue_topic_fetch_bytes_total{topic='orders'} > 0").size() == 1);

      List<String> queries =
          new ArrayList<>(
              JSON.readTree(FILES.resolve("dashboard.json").toFile()).findValuesAsText("expr"));
      assertFalse(queries.isEmpty());
      for (String query : queries) {
        String plain = query.replace("$__rate_interval", "5m").replaceAll("\\$\\w+", ".*");
        await(plain, () -> !query(plain).isEmpty() && !query(plain).toString().contains("NaN"));
      }
      assertEquals(1, query("segue_kafka_remote_reader_queue").size());
      JsonNode alerts = new YAMLMapper().readTree(FILES.resolve("alerts.yml").toFile());
      for (String alert : alerts.findValuesAsText("expr")) {
        assertTrue(query(alert).isEmpty(), "a healthy broker has " + alert);
        String always = alert.replaceAll(" > [\\d.]+", " > -1e9");
        assertFalse(query(always).isEmpty(), "there is no data for " + alert);
      }
    } finally {
      server.destroyForcibly();
    }
  }

  private Process startPrometheus(String exporter) throws Exception {
    String config =
        """
        global: {scrape_interval: 2s}
        rule_files: [%s]
        scrape_configs:
          - job_name: kafka
            static_configs: [{targets: ['%s']}]
        """
            .formatted(FILES.resolve("alerts.yml"), exporter);
    return new ProcessBuilder(
            "prometheus",
            "--config.file=" + Files.writeString(Host.WORK.resolve("prometheus.yml"), config),
            "--storage.tsdb.path=" + Host.WORK.resolve("prometheus"),
            "--web.listen-address=" + prometheus)
        .redirectErrorStream(true)
        .redirectOutput(Host.WORK.resolve("prometheus.log").toFile())
        .start();
  }

  private JsonNode query(String query) throws Exception {
    String url = "http://" + prometheus + "/api/v1/query?query=" + URLEncoder.encode(query, UTF_8);
    JsonNode answer = JSON.readTree(Host.get(url).body());
    assertEquals("success", answer.get("status").asText(), answer::toString);
    return answer.at("/data/result");
  }
}
