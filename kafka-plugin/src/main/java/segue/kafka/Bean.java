package segue.kafka;

import java.lang.management.ManagementFactory;
import java.util.Map;
import java.util.function.Supplier;
import javax.management.Attribute;
import javax.management.AttributeList;
import javax.management.AttributeNotFoundException;
import javax.management.DynamicMBean;
import javax.management.JMException;
import javax.management.MBeanAttributeInfo;
import javax.management.MBeanInfo;
import javax.management.MBeanServer;
import javax.management.ObjectName;
import javax.management.ReflectionException;
import org.slf4j.LoggerFactory;

/** An MBean in the domain {@code segue.kafka} whose attributes are read-only numbers. */
final class Bean implements DynamicMBean {
  private static final MBeanServer SERVER = ManagementFactory.getPlatformMBeanServer();

  /** A number and what it means. */
  static final class Reading {
    final double value;
    final String meaning;

    Reading(double value, String meaning) {
      this.value = value;
      this.meaning = meaning;
    }
  }

  /** Ends each name. Every class loader has its own library, and those after the first a number. */
  private static String copy = "";

  private final Supplier<Map<String, Reading>> attributes;

  private Bean(Supplier<Map<String, Reading>> attributes) {
    this.attributes = attributes;
  }

  /** Registers this class loader's first MBean, and so takes the first number that is free. */
  static void registerFirst(String properties, Supplier<Map<String, Reading>> attributes) {
    // The server is the one lock that all class loaders share.
    synchronized (SERVER) {
      try {
        for (int number = 2; SERVER.isRegistered(name(properties)); number++) {
          copy = ",copy=" + number;
        }
      } catch (JMException e) {
        warn(properties, e);
      }
      register(properties, attributes);
    }
  }

  static void register(String properties, Supplier<Map<String, Reading>> attributes) {
    try {
      SERVER.registerMBean(new Bean(attributes), name(properties));
    } catch (JMException e) {
      warn(properties, e);
    }
  }

  static void unregister(String properties) {
    try {
      SERVER.unregisterMBean(name(properties));
    } catch (JMException e) {
      warn(properties, e);
    }
  }

  private static ObjectName name(String properties) throws JMException {
    return new ObjectName("segue.kafka:" + properties + copy);
  }

  private static void warn(String properties, JMException e) {
    LoggerFactory.getLogger(Bean.class).warn("JMX refused a change to {}", properties, e);
  }

  @Override
  public Object getAttribute(String name) throws AttributeNotFoundException {
    Reading reading = attributes.get().get(name);
    if (reading == null) {
      throw new AttributeNotFoundException(name);
    }
    return reading.value;
  }

  @Override
  public AttributeList getAttributes(String[] names) {
    Map<String, Reading> readings = attributes.get();
    AttributeList found = new AttributeList();
    for (String name : names) {
      if (readings.containsKey(name)) {
        found.add(new Attribute(name, readings.get(name).value));
      }
    }
    return found;
  }

  @Override
  public MBeanInfo getMBeanInfo() {
    MBeanAttributeInfo[] infos =
        attributes.get().entrySet().stream()
            .map(
                entry ->
                    new MBeanAttributeInfo(
                        entry.getKey(), "double", entry.getValue().meaning, true, false, false))
            .toArray(MBeanAttributeInfo[]::new);
    return new MBeanInfo(Bean.class.getName(), "segue's metrics", infos, null, null, null);
  }

  @Override
  public void setAttribute(Attribute attribute) throws AttributeNotFoundException {
    throw new AttributeNotFoundException(attribute.getName() + " cannot be set");
  }

  @Override
  public AttributeList setAttributes(AttributeList changes) {
    return new AttributeList();
  }

  @Override
  public Object invoke(String action, Object[] arguments, String[] signature)
      throws ReflectionException {
    throw new ReflectionException(new NoSuchMethodException(action));
  }
}
