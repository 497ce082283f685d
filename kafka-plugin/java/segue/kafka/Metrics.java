package segue.kafka;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.lang.management.ManagementFactory;
import java.util.LinkedHashMap;
import java.util.Map;
import javax.management.Attribute;
import javax.management.AttributeList;
import javax.management.AttributeNotFoundException;
import javax.management.DynamicMBean;
import javax.management.InstanceAlreadyExistsException;
import javax.management.JMException;
import javax.management.MBeanAttributeInfo;
import javax.management.MBeanInfo;
import javax.management.ObjectName;
import javax.management.ReflectionException;
import org.slf4j.LoggerFactory;

/** The library's metrics as read-only attributes, summed over all its storage managers. */
final class Metrics implements DynamicMBean {
  private static final String NAME = "segue.kafka:type=Metrics";

  private record Reading(double value, String meaning) {}

  private Metrics() {}

  /** Each class loader has its own copy of the library, and those after the first are numbered. */
  static void register() {
    for (int copy = 1; ; copy++) {
      try {
        ObjectName name = new ObjectName(copy == 1 ? NAME : NAME + ",copy=" + copy);
        ManagementFactory.getPlatformMBeanServer().registerMBean(new Metrics(), name);
        return;
      } catch (InstanceAlreadyExistsException taken) {
        // The next number may be free.
      } catch (JMException e) {
        LoggerFactory.getLogger(Metrics.class).warn("Metrics will not be in JMX", e);
        return;
      }
    }
  }

  @Override
  public Object getAttribute(String name) throws AttributeNotFoundException {
    Reading reading = read().get(name);
    if (reading == null) {
      throw new AttributeNotFoundException(name);
    }
    return reading.value();
  }

  @Override
  public AttributeList getAttributes(String[] names) {
    Map<String, Reading> readings = read();
    AttributeList found = new AttributeList();
    for (String name : names) {
      if (readings.containsKey(name)) {
        found.add(new Attribute(name, readings.get(name).value()));
      }
    }
    return found;
  }

  @Override
  public MBeanInfo getMBeanInfo() {
    MBeanAttributeInfo[] attributes =
        read().entrySet().stream()
            .map(
                entry ->
                    new MBeanAttributeInfo(
                        entry.getKey(), "double", entry.getValue().meaning(), true, false, false))
            .toArray(MBeanAttributeInfo[]::new);
    return new MBeanInfo(Metrics.class.getName(), "segue's metrics", attributes, null, null, null);
  }

  @Override
  public void setAttribute(Attribute attribute) throws AttributeNotFoundException {
    throw new AttributeNotFoundException(attribute.getName() + " cannot be set");
  }

  @Override
  public AttributeList setAttributes(AttributeList attributes) {
    return new AttributeList();
  }

  @Override
  public Object invoke(String action, Object[] arguments, String[] signature)
      throws ReflectionException {
    throw new ReflectionException(new NoSuchMethodException(action));
  }

  private static Map<String, Reading> read() {
    Map<String, Reading> readings = new LinkedHashMap<>();
    try {
      for (String line : Native.metrics().lines().toList()) {
        String[] parts = line.split("\t", 3);
        readings.put(parts[0], new Reading(Double.parseDouble(parts[1]), parts[2]));
      }
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
    return readings;
  }
}
