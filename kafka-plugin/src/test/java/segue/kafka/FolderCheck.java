package segue.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.apache.kafka.common.record.FileLogInputStream.FileChannelRecordBatch;
import org.apache.kafka.common.record.FileRecords;
import org.apache.kafka.storage.internals.checkpoint.LeaderEpochCheckpointFile;
import org.apache.kafka.storage.internals.log.EpochEntry;
import org.apache.kafka.storage.internals.log.LogDirFailureChannel;
import org.apache.kafka.storage.internals.log.OffsetIndex;
import org.apache.kafka.storage.internals.log.ProducerStateEntry;
import org.apache.kafka.storage.internals.log.ProducerStateManager;
import org.apache.kafka.storage.internals.log.TimeIndex;
import org.apache.kafka.storage.internals.log.TransactionIndex;

/**
 * Checks a rebuilt partition folder with Kafka's own classes. A broker would rebuild a bad index or
 * snapshot in silence, so serving the right records does not show that these are right.
 */
final class FolderCheck {
  private FolderCheck() {}

  static void compare(Path original, Path rebuilt) throws IOException {
    for (Path log : Host.files(rebuilt, ".log")) {
      try (FileRecords records = FileRecords.open(log.toFile(), false)) {
        List<FileChannelRecordBatch> batches = new ArrayList<>();
        records.batches().forEach(batches::add);
        batches.forEach(batch -> batch.ensureValid());
        if (!batches.isEmpty()) {
          checkOffsetIndex(log, batches);
          checkTimeIndex(log, batches);
        }
      }
    }
    assertTrue(!aborts(original).isEmpty(), "the original has no aborts");
    assertIterableEquals(aborts(original), aborts(rebuilt));
    assertEquals(epochs(original), epochs(rebuilt));

    int compared = 0;
    for (Path snapshot : Host.files(rebuilt, ".snapshot")) {
      List<String> producers = producers(snapshot);
      Path kafkas = original.resolve(snapshot.getFileName());
      if (Files.exists(kafkas)) {
        assertIterableEquals(producers(kafkas), producers);
        compared += producers.size();
      }
    }
    assertTrue(compared > 0, "no snapshot with producers is at an offset where Kafka made one");
  }

  private static void checkOffsetIndex(Path log, List<FileChannelRecordBatch> batches)
      throws IOException {
    try (OffsetIndex index =
        new OffsetIndex(sibling(log, ".index"), Host.baseOffset(log), -1, false)) {
      index.sanityCheck();
      // Kafka's default interval between entries.
      boolean small = batches.get(batches.size() - 1).position() <= 4096;
      assertTrue(small || index.entries() > 0, log + " has an empty offset index");
      for (FileChannelRecordBatch batch : batches) {
        int position = index.lookup(batch.lastOffset()).position();
        boolean atBatch = batches.stream().anyMatch(other -> other.position() == position);
        assertTrue(
            atBatch && position <= batch.position(),
            "the index misplaces offset " + batch.lastOffset());
      }
    }
  }

  private static void checkTimeIndex(Path log, List<FileChannelRecordBatch> batches)
      throws IOException {
    try (TimeIndex index =
        new TimeIndex(sibling(log, ".timeindex"), Host.baseOffset(log), -1, false)) {
      index.sanityCheck();
      long latest = -1;
      for (FileChannelRecordBatch batch : batches) {
        if (batch.maxTimestamp() > latest) {
          latest = batch.maxTimestamp();
          assertTrue(
              index.lookup(latest).offset() <= batch.lastOffset(),
              "the index misplaces time " + latest);
        }
      }
      // After a clean stop, Kafka takes the last entry for the segment's largest timestamp.
      assertEquals(latest, index.lastEntry().timestamp());
    }
  }

  private static List<String> aborts(Path folder) throws IOException {
    List<String> aborts = new ArrayList<>();
    for (Path file : Host.files(folder, ".txnindex")) {
      try (TransactionIndex index = new TransactionIndex(Host.baseOffset(file), file.toFile())) {
        index.sanityCheck();
        index.allAbortedTxns().forEach(abort -> aborts.add(abort.toString()));
      }
    }
    return aborts;
  }

  private static List<EpochEntry> epochs(Path folder) throws IOException {
    File file = LeaderEpochCheckpointFile.newFile(folder.toFile());
    return new LeaderEpochCheckpointFile(file, new LogDirFailureChannel(1)).read();
  }

  /** Reading a snapshot also checks its version and checksum. */
  private static List<String> producers(Path snapshot) throws IOException {
    return ProducerStateManager.readSnapshot(snapshot.toFile()).stream()
        .map(ProducerStateEntry::toString)
        .sorted()
        .toList();
  }

  /** Opening an index would create one that is missing. */
  private static File sibling(Path log, String suffix) {
    Path file = log.resolveSibling(log.getFileName().toString().replace(".log", suffix));
    assertTrue(Files.exists(file), file + " is missing");
    return file.toFile();
  }
}
