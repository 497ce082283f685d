import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.util.Arrays;
import java.util.Comparator;
import java.util.List;

/** Runs the suites' public static methods: all, or those whose names contain an argument. */
public final class Tests {
  private Tests() {}

  public static void main(String[] names) throws Exception {
    int passed = 0;
    int failed = 0;
    for (Class<?> suite :
        List.<Class<?>>of(DirectTests.class, TransformTests.class, BrokerTests.class)) {
      Method[] tests = suite.getDeclaredMethods();
      Arrays.sort(tests, Comparator.comparing(Method::getName));
      for (Method test : tests) {
        String name = suite.getName() + "." + test.getName();
        boolean wanted = names.length == 0 || Arrays.stream(names).anyMatch(name::contains);
        if (!wanted || !Modifier.isPublic(test.getModifiers())) {
          continue;
        }
        long start = System.nanoTime();
        try {
          test.invoke(null);
          System.out.printf("ok      %s (%.1f s)%n", name, (System.nanoTime() - start) / 1e9);
          passed++;
        } catch (InvocationTargetException e) {
          System.out.println("FAILED  " + name);
          e.getCause().printStackTrace(System.out);
          failed++;
        }
        // A failed test of interrupts must not fail the next.
        Thread.interrupted();
      }
    }
    if (passed + failed == 0) {
      System.err.println("error: no test's name contains any of " + List.of(names));
    }
    System.out.println(passed + " passed, " + failed + " failed");
    System.exit(failed == 0 && passed > 0 ? 0 : 1);
  }
}
