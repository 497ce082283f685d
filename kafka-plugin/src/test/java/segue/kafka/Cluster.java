package segue.kafka;

import java.io.IOException;
import java.io.StringReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.stream.Collectors;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.Uuid;

/** A KRaft cluster on loopback. Its brokers are numbered from 1. */
public final class Cluster implements AutoCloseable {
  /** The id of a controller that runs apart. */
  static final int CONTROLLER = 100;

  private static final String SETTINGS =
      """
      listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      controller.listener.names=CONTROLLER
      auto.create.topics.enable=false
      auto.leader.rebalance.enable=false
      offsets.topic.num.partitions=1
      offsets.topic.replication.factor=%1$d
      transaction.state.log.num.partitions=1
      transaction.state.log.replication.factor=%1$d
      transaction.state.log.min.isr=1
      # Starting and stopping each take a few heartbeats.
      broker.heartbeat.interval.ms=250
      group.initial.rebalance.delay.ms=0
      # The default would take a quarter of the heap.
      log.cleaner.dedupe.buffer.size=4194304
      """;

  /** Every wait between a segment's roll and its local deletion is cut short. */
  private static final String TIERING =
      """
      remote.log.storage.manager.class.path=%s
      remote.log.metadata.manager.listener.name=PLAINTEXT
      rlmm.config.remote.log.metadata.topic.replication.factor=%d
      rlmm.config.remote.log.metadata.topic.min.isr=1
      socket.send.buffer.bytes=-1
      remote.log.manager.task.interval.ms=200
      log.initial.task.delay.ms=100
      log.retention.check.interval.ms=200
      log.segment.delete.delay.ms=100
      replica.high.watermark.checkpoint.interval.ms=500
      """;

  final Kafka kafka;
  final List<Node> nodes = new ArrayList<>();
  final String id = Uuid.randomUuid().toString();

  /** The first {@code combined} brokers are also controllers. With none, one runs apart. */
  Cluster(Kafka kafka, String name, int brokers, int combined) throws IOException {
    this.kafka = kafka;
    Path folder = Host.WORK.resolve(name);
    for (int broker = 1; broker <= brokers; broker++) {
      nodes.add(new Node(kafka, folder.resolve("" + broker), broker, true, broker <= combined));
    }
    if (combined == 0) {
      nodes.add(new Node(kafka, folder.resolve("controller"), CONTROLLER, false, true));
    }
    set(SETTINGS.formatted(brokers));
    String voters =
        nodes.stream()
            .filter(node -> node.isController)
            .map(node -> node.id + "@127.0.0.1:" + node.controllerPort)
            .collect(Collectors.joining(","));
    for (Node node : nodes) {
      List<String> roles = new ArrayList<>();
      List<String> listeners = new ArrayList<>();
      if (node.isBroker) {
        roles.add("broker");
        listeners.add("PLAINTEXT://127.0.0.1:" + node.port);
      }
      if (node.isController) {
        roles.add("controller");
        listeners.add("CONTROLLER://127.0.0.1:" + node.controllerPort);
      }
      node.settings.put("node.id", "" + node.id);
      node.settings.put("process.roles", String.join(",", roles));
      node.settings.put("listeners", String.join(",", listeners));
      node.settings.put("controller.quorum.voters", voters);
      node.settings.put("log.dirs", node.data().toString());
    }
  }

  public Cluster(String name, int brokers, int combined) throws IOException {
    this(Kafka.TESTED, name, brokers, combined);
  }

  /** One process, with the plugin. */
  static Cluster single(String name, Map<String, String> plugin) throws IOException {
    return new Cluster(name, 1, 1).tiering(plugin);
  }

  /** Adds lines of {@code server.properties} to every node. */
  public Cluster set(String lines) throws IOException {
    Properties properties = new Properties();
    properties.load(new StringReader(lines));
    for (Node node : nodes) {
      properties.forEach((name, value) -> node.settings.put((String) name, (String) value));
    }
    return this;
  }

  /** Sets up the plugin, whose settings are given without their prefix. */
  Cluster tiering(Map<String, String> plugin) throws IOException {
    for (Node node : nodes) {
      node.settings.keySet().removeIf(name -> name.startsWith("rsm.config."));
      plugin.forEach((name, value) -> node.settings.put("rsm.config." + name, value));
    }
    return installPlugin()
        .set(
            """
            remote.log.storage.system.enable=true
            remote.log.storage.manager.class.name=segue.kafka.SegueRemoteStorageManager
            rlmm.config.remote.log.metadata.topic.num.partitions=1
            """);
  }

  /** Sets only what {@code segue restore} cannot print. */
  Cluster installPlugin() throws IOException {
    return set(TIERING.formatted(Host.JAR, brokers().size()));
  }

  /** Formats it with a dynamic quorum. Its first node must be its only controller. */
  Cluster formatDynamic() throws Exception {
    set("controller.quorum.bootstrap.servers=127.0.0.1:" + nodes.get(0).controllerPort);
    for (Node node : nodes) {
      node.settings.remove("controller.quorum.voters");
      node.format(id, List.of(node.isController ? "--standalone" : "--no-initial-controllers"));
    }
    return this;
  }

  /** Kills every node at once, and deletes its disk. Returns when that was. */
  long destroy() throws IOException {
    long time = System.currentTimeMillis();
    nodes.stream().filter(Node::isRunning).forEach(Node::beginKill);
    close();
    for (Node node : nodes) {
      Host.delete(node.data());
    }
    return time;
  }

  Cluster format(String... flags) throws Exception {
    for (Node node : nodes) {
      if (!Files.exists(node.data().resolve("meta.properties"))) {
        node.format(id, List.of(flags));
      }
    }
    return this;
  }

  /** Formats the nodes that are new, and starts those that are not running. */
  public Cluster start() throws Exception {
    format();
    List<Node> stopped = nodes.stream().filter(node -> !node.isRunning()).toList();
    for (Node node : stopped) {
      node.launch();
    }
    for (Node node : stopped) {
      node.awaitReady();
    }
    return this;
  }

  public Node broker(int number) {
    return nodes.get(number - 1);
  }

  List<Node> brokers() {
    return nodes.stream().filter(node -> node.isBroker).toList();
  }

  public String bootstrap() {
    return brokers().stream()
        .filter(Node::isRunning)
        .map(node -> "127.0.0.1:" + node.port)
        .collect(Collectors.joining(","));
  }

  public Map<String, Object> clientConfig() {
    return new HashMap<>(Map.of("bootstrap.servers", bootstrap()));
  }

  Admin admin() {
    return Admin.create(clientConfig());
  }

  @Override
  public void close() {
    nodes.forEach(Node::kill);
  }
}
