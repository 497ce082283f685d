package segue.kafka;

import java.io.IOException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Hands the library's log lines to slf4j.
 *
 * <p>Its thread never ends. That also keeps the class loader alive, so the JVM never unloads the
 * library under threads that are still running its code.
 */
final class LogRelay {
  private static final Logger ROOT = LoggerFactory.getLogger("segue");

  private LogRelay() {}

  static void start() {
    Thread thread = new Thread(LogRelay::run, "segue-log");
    thread.setDaemon(true);
    thread.start();
  }

  private static void run() {
    while (true) {
      try {
        String line = Native.nextLogLine(ROOT.isDebugEnabled());
        if (line != null) {
          relay(line.split(" ", 3));
        }
      } catch (IOException | RuntimeException e) {
        ROOT.error("Lost a log line", e);
      }
    }
  }

  private static void relay(String[] parts) {
    String target = parts[1].replace("::", ".");
    Logger logger =
        LoggerFactory.getLogger(target.startsWith("segue") ? target : "segue." + target);
    switch (parts[0]) {
      case "ERROR":
        logger.error(parts[2]);
        break;
      case "WARN":
        logger.warn(parts[2]);
        break;
      case "INFO":
        logger.info(parts[2]);
        break;
      default:
        logger.debug(parts[2]);
    }
  }
}
