package segue.kafka;

import static org.junit.jupiter.api.Assertions.assertNotNull;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;

/** The benchmarks' model of S3, over a folder. It ends with this process. */
final class ModelledS3 {
  /** A heap that is fixed and touched, so that what changes in the resident size is native. */
  static final String[] BROKER_JVM = {
    "-Xms1g", "-Xmx1g", "-XX:+AlwaysPreTouch", "-XX:TieredStopAtLevel=4"
  };

  final Path bucket;
  private final Process process;
  private final String endpoint;

  ModelledS3(String name) throws IOException {
    bucket = Files.createDirectories(Host.WORK.resolve("s3").resolve(name));
    String program = System.getProperty("s3.model");
    ProcessBuilder builder = new ProcessBuilder(program, bucket.getParent().toString(), "instant");
    process = builder.redirectError(ProcessBuilder.Redirect.INHERIT).start();
    endpoint = process.inputReader().readLine();
    assertNotNull(endpoint, "the S3 model did not start");
  }

  long pid() {
    return process.pid();
  }

  /** The plugin's, in this prefetch mode. */
  Map<String, String> settings(String mode) {
    String store = "s3://" + bucket.getFileName();
    return Map.of(
        "store", store, "s3.endpoint", endpoint, "s3.region", "us-east-1", "prefetch", mode);
  }

  void setModel(String name, Object seed) throws IOException {
    ask("model " + name + " " + seed);
  }

  void setLink(int mibPerSecond) throws IOException {
    ask("{\"model\": {\"link_mib_per_s\": " + mibPerSecond + "}}");
  }

  /** Of data and of metadata, so far. */
  long gets() throws IOException {
    JsonNode counts = ask("stats");
    return counts.get("data_gets").asLong() + counts.get("metadata_gets").asLong();
  }

  private JsonNode ask(String command) throws IOException {
    process.outputWriter().write(command + "\n");
    process.outputWriter().flush();
    return new ObjectMapper().readTree(process.inputReader().readLine());
  }
}
