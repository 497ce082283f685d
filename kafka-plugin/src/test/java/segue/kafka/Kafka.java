package segue.kafka;

import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;

/** A release of Apache Kafka, whose jars Maven fetches on first use. */
record Kafka(String version, String java) {
  private static final Path RESOURCES = Path.of("kafka-plugin/src/test/resources").toAbsolutePath();
  private static final String EXPORTER = "jmx_prometheus_javaagent-1.0.1.jar";

  /** The one that this run tests. */
  static final Kafka TESTED =
      new Kafka(System.getProperty("broker.version"), System.getProperty("broker.java", "java"));

  /** The one that a lost cluster is restored onto. Kafka 3 comes back only as Kafka 4. */
  static final Kafka RESTORED = TESTED.isAtLeast("4") ? TESTED : new Kafka("4.4.0", "java");

  boolean isAtLeast(String other) {
    return Runtime.Version.parse(version + ".1").compareTo(Runtime.Version.parse(other)) >= 0;
  }

  /** The command that runs one of Kafka's main classes. */
  List<String> command(List<String> options, String... mainAndArguments) throws Exception {
    String classPath =
        Host.files(jars(), ".jar").stream()
            .filter(jar -> !jar.endsWith(EXPORTER))
            .map(Path::toString)
            .collect(Collectors.joining(File.pathSeparator));
    List<String> command = new ArrayList<>(List.of(java, "-Xmx512m", "-XX:TieredStopAtLevel=1"));
    command.add("-Djava.net.preferIPv4Stack=true");
    command.add("-Dlog4j2.configurationFile=" + RESOURCES.resolve("broker-log4j2.properties"));
    command.addAll(options);
    command.addAll(List.of("-cp", classPath));
    command.addAll(List.of(mainAndArguments));
    return command;
  }

  /** Runs a tool, and returns what it prints with no log lines between. */
  String tool(String... mainAndArguments) throws Exception {
    List<String> quiet = List.of("-Dlog4j2.configurationFile=none");
    return Host.run(Map.of(), command(quiet, mainAndArguments)).orFail();
  }

  Path exporter() throws Exception {
    return jars().resolve(EXPORTER);
  }

  private Path jars() throws Exception {
    Path pom = RESOURCES.resolve("broker-pom.xml");
    Path jars =
        Host.WORK.resolveSibling("kafka-" + version + "_" + Files.readString(pom).hashCode());
    if (!Files.exists(jars)) {
      Path fetched = Host.WORK.resolve("fetched");
      Host.run(
              "mvn",
              "--batch-mode",
              "--file=" + Files.copy(pom, Host.WORK.resolve(version + ".xml")),
              "dependency:copy-dependencies",
              "-Dkafka.version=" + version,
              "-DoutputDirectory=" + fetched)
          .orFail();
      // So that an interrupted fetch is never taken as complete.
      Files.move(fetched, jars);
    }
    return jars;
  }
}
