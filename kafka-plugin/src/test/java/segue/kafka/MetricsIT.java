package segue.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrowsExactly;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.management.ManagementFactory;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Collectors;
import javax.management.MBeanAttributeInfo;
import javax.management.MBeanServer;
import javax.management.ObjectName;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** The plugin's MBeans. */
@Tag("manager")
final class MetricsIT {
  private static final MBeanServer JMX = ManagementFactory.getPlatformMBeanServer();
  private static final String STORE = Host.WORK.resolve("counted").toString();

  @Test
  void theLibrarysMetricsHaveBothTheirNames() throws Exception {
    Sample sample = Sample.of("orders", false);
    try (RemoteStorageManager manager = ManagerIT.open(Map.of("store", STORE))) {
      manager.copyLogSegmentData(sample.metadata(), sample.data());
      ManagerIT.checkWhole(manager, sample);
      long up = ManagerIT.metric("segue_store_bytes_total.up");
      assertTrue(up >= sample.bytes().length, "too few bytes up");
      assertEquals(up, read("StorageMetrics,name=StoreBytes,direction=up", "Count"));
      assertTrue(ManagerIT.metric("segue_held_bytes") > 0, "nothing is held");
      assertTrue(read("StorageMetrics,name=HeldBytes", "Value") > 0, "nothing is held");
      long waits = ManagerIT.metric("segue_read_wait_seconds.seek.count");
      assertTrue(waits > 0, "no wait was recorded");
      assertEquals(waits, read("StorageMetrics,name=ReadWaitSeconds,place=seek", "Count"));
      assertEquals(
          ManagerIT.metric("segue_read_wait_seconds.seek.le_0.5"),
          read("StorageMetrics,name=ReadWaitSeconds,place=seek,le=0.5", "Count"));
    }
  }

  /** MBeans are registered only at the start, so a series that appears later would have none. */
  @Test
  void everySeriesIsThereFromTheStartAndIsDescribed() throws Exception {
    Sample sample = Sample.of("orders", true);
    try (RemoteStorageManager manager = ManagerIT.open(Map.of("store", STORE))) {
      manager.copyLogSegmentData(sample.metadata(), sample.data());
      ManagerIT.checkWhole(manager, sample);
      manager.fetchIndex(sample.metadata(), IndexType.OFFSET).close();
      manager.deleteLogSegmentData(sample.metadata());
    }
    int attributes = 0;
    for (ObjectName bean : beans("StorageMetrics")) {
      for (MBeanAttributeInfo info : JMX.getMBeanInfo(bean).getAttributes()) {
        assertFalse(info.getDescription().isEmpty(), bean + " has no description");
        attributes++;
      }
    }
    ObjectName flat = new ObjectName("segue.kafka:type=Metrics");
    assertEquals(JMX.getMBeanInfo(flat).getAttributes().length, attributes);
    assertTrue(JMX.isRegistered(name("StorageMetrics,name=Hedges,what=metadata")));
  }

  @Test
  void callsAreCountedForTheirTopicAndForAll() throws Exception {
    Sample sample = Sample.of("by.topic", false);
    try (RemoteStorageManager manager = ManagerIT.open(Map.of("store", STORE))) {
      long before = read("TopicMetrics,name=FetchBytes", "Count");
      manager.copyLogSegmentData(sample.metadata(), sample.data());
      ManagerIT.checkWhole(manager, sample);
      assertThrowsExactly(
          RemoteResourceNotFoundException.class,
          () -> manager.fetchIndex(sample.metadata(), IndexType.TRANSACTION));
      manager.deleteLogSegmentData(sample.metadata());
      assertThrowsExactly(
          RemoteResourceNotFoundException.class,
          () -> manager.fetchLogSegment(sample.metadata(), 0));

      int size = sample.bytes().length;
      Map<String, Integer> expected =
          Map.of(
              "FetchRequests", 3,
              "FetchBytes", size,
              "FetchErrors", 1,
              "CopyRequests", 1,
              "CopyBytes", size,
              "CopyErrors", 0,
              "DeleteRequests", 1);
      for (Map.Entry<String, Integer> metric : expected.entrySet()) {
        String bean = "TopicMetrics,name=" + metric.getKey() + ",topic=by.topic";
        assertEquals((long) metric.getValue(), read(bean, "Count"), bean);
      }
      assertEquals(before + size, read("TopicMetrics,name=FetchBytes", "Count"));
    }
  }

  @Test
  void topicsBeyondTheLimitShareOneNameUntilAnIdleTopicGivesWay() throws Exception {
    ManagerIT.open(Map.of("store", STORE)).close();
    TopicMetrics.of("resident");
    Set<String> before = topics();
    // One of the names is that of the others.
    Map<String, String> full = Map.of("store", STORE, "jmx.max.topics", "" + (before.size() - 1));
    try (RemoteStorageManager manager = ManagerIT.open(full)) {
      for (String topic : List.of("late", "later")) {
        manager.deleteLogSegmentData(Sample.of(topic, false).metadata());
      }
      assertEquals(before, topics());
      assertEquals(2, read("TopicMetrics,name=DeleteRequests,topic=(other)", "Count"));

      TopicMetrics.of("late", System.nanoTime() + Duration.ofDays(1).toNanos());
      assertTrue(topics().contains("late"));
      assertEquals(before.size(), topics().size());
    }
  }

  private static Set<String> topics() throws Exception {
    return beans("TopicMetrics").stream()
        .map(bean -> bean.getKeyProperty("topic"))
        .filter(topic -> topic != null)
        .collect(Collectors.toSet());
  }

  /** Those of this class loader. */
  private static List<ObjectName> beans(String type) throws Exception {
    return JMX.queryNames(name(type + ",*"), null).stream()
        .filter(bean -> bean.getKeyProperty("copy") == null)
        .toList();
  }

  private static long read(String bean, String attribute) throws Exception {
    return ((Double) JMX.getAttribute(name(bean), attribute)).longValue();
  }

  private static ObjectName name(String bean) throws Exception {
    return new ObjectName("segue.kafka:type=" + bean);
  }
}
