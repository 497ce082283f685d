import java.time.Duration;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.Callable;

/** Assertions, and waiting for a condition. */
final class Check {
  /** Only a failing run waits this long, so it is generous to a loaded machine. */
  static final Duration PATIENCE = Duration.ofSeconds(120);

  interface Action {
    void run() throws Exception;
  }

  private Check() {}

  static void that(boolean condition, String problem) {
    if (!condition) {
      throw new AssertionError(problem);
    }
  }

  static void equal(Object expected, Object found) {
    that(Objects.equals(expected, found), "expected " + expected + ", found " + found);
  }

  /** Names only the first difference, since the lists are long. */
  static void sameItems(List<?> expected, List<?> found) {
    for (int i = 0; i < Math.min(expected.size(), found.size()); i++) {
      equal(expected.get(i), found.get(i));
    }
    that(expected.size() == found.size(), found.size() + " items, not " + expected.size());
  }

  static void contains(String text, String part) {
    that(text.contains(part), "'" + part + "' is not in: " + text);
  }

  /** Requires exactly this class, not a subclass, and returns the exception. */
  static Exception fails(Class<? extends Exception> type, Action action) {
    try {
      action.run();
    } catch (Exception e) {
      if (e.getClass() != type) {
        throw new AssertionError("expected " + type.getName() + ", found " + e, e);
      }
      return e;
    }
    throw new AssertionError("expected " + type.getName() + ", but nothing was thrown");
  }

  static void await(String what, Callable<Boolean> done) throws Exception {
    long start = System.nanoTime();
    while (!done.call()) {
      inTime(start, what);
      Thread.sleep(20);
    }
  }

  static void inTime(long startNanos, String what) {
    if (System.nanoTime() - startNanos > PATIENCE.toNanos()) {
      throw new AssertionError("gave up waiting for " + what);
    }
  }
}
