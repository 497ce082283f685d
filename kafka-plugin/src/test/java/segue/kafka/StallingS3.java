package segue.kafka;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.io.OutputStream;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/**
 * Serves a folder's files as a bucket, but holds back each one's bytes from some position on. It
 * answers anything else, uploads too, with 503.
 */
final class StallingS3 implements AutoCloseable {
  private static final String BUCKET = "bucket";

  private final Path folder;
  private final int stallAt;
  private final HttpServer server;
  private final ExecutorService threads = Executors.newCachedThreadPool();
  private final CompletableFuture<Void> released = new CompletableFuture<>();

  StallingS3(Path folder, int stallAt) throws IOException {
    this.folder = folder;
    this.stallAt = stallAt;
    server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
    server.createContext("/", this::answer);
    server.setExecutor(threads);
    server.start();
  }

  /** The plugin's settings for this server. */
  Map<String, String> settings(String deadline) {
    String endpoint = "http://127.0.0.1:" + server.getAddress().getPort();
    return Map.of(
        "store",
        "s3://" + BUCKET,
        "s3.endpoint",
        endpoint,
        "s3.region",
        "us-east-1",
        "read.deadline",
        deadline);
  }

  void release() {
    released.complete(null);
  }

  @Override
  public void close() {
    release();
    server.stop(0);
    threads.shutdown();
  }

  private void answer(HttpExchange exchange) throws IOException {
    try (exchange) {
      exchange.getRequestBody().transferTo(OutputStream.nullOutputStream());
      Path file =
          folder.resolve(exchange.getRequestURI().getPath().replaceFirst("^/" + BUCKET + "/?", ""));
      if (!exchange.getRequestMethod().equals("GET") || !Files.isRegularFile(file)) {
        exchange.sendResponseHeaders(503, -1);
        return;
      }
      byte[] bytes = Files.readAllBytes(file);
      int start = 0;
      int end = bytes.length;
      String range = exchange.getRequestHeaders().getFirst("Range");
      if (range != null) {
        String[] bounds = range.substring("bytes=".length()).split("-");
        start = Integer.parseInt(bounds[0]);
        end = bounds.length == 1 ? end : (int) Math.min(end, Long.parseLong(bounds[1]) + 1);
        exchange
            .getResponseHeaders()
            .set("Content-Range", "bytes " + start + "-" + (end - 1) + "/" + bytes.length);
      }
      exchange.getResponseHeaders().set("ETag", "\"1\"");
      exchange.getResponseHeaders().set("Last-Modified", "Tue, 14 Nov 2023 22:13:20 GMT");
      exchange.sendResponseHeaders(range == null ? 200 : 206, end - start);
      int middle = Math.max(start, Math.min(end, stallAt));
      OutputStream body = exchange.getResponseBody();
      body.write(bytes, start, middle - start);
      body.flush();
      if (middle < end) {
        released.join();
        body.write(bytes, middle, end - middle);
      }
    }
  }
}
