package segue.kafka;

import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.concurrent.Callable;

/** What JUnit's assertions lack: parts of a text, and waiting for a condition. */
public final class Checks {
  /** Only a failing run waits this long, so it is generous to a loaded machine. */
  static final Duration TIMEOUT = Duration.ofSeconds(180);

  private Checks() {}

  public static void assertContains(String text, String part) {
    assertTrue(text.contains(part), () -> "'" + part + "' is not in: " + tail(text));
  }

  public static void await(String what, Callable<Boolean> done) throws Exception {
    long start = System.nanoTime();
    while (!done.call()) {
      inTime(start, what);
      Thread.sleep(50);
    }
  }

  static void inTime(long startNanos, String what) {
    assertTrue(System.nanoTime() - startNanos < TIMEOUT.toNanos(), "gave up waiting for " + what);
  }

  static String tail(String text) {
    return text.substring(Math.max(0, text.length() - 4000));
  }
}
