# Alert rules for Prometheus, on the metrics of exporter.yml.
groups:
  - name: segue
    rules:
      - alert: SegueUnreadableSegment
        expr: increase(segue_unreadable_fetches_total[10m]) > 0
        for: 0m
        labels: {severity: critical}
        annotations:
          summary: A segment is damaged, or its key or a permission is missing, and consumers wait at it. The broker log names it.
      - alert: SegueWritesRefused
        expr: increase(segue_refused_writes_total[10m]) > 0
        for: 0m
        labels: {severity: critical}
        annotations:
          summary: Another cluster owns a topic, or an encrypted one would get clear text, so nothing of it is tiered. The broker log says which.
      - alert: SegueBackupBehind
        expr: segue_backup_lag_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A restore would lose more than a minute of records. The broker log says why.
      - alert: SegueBackupMissedRecords
        expr: increase(segue_backup_missed_offsets_total[10m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: Kafka deleted records before they were backed up. `segue status` lists them.
      - alert: SegueStoreFailing
        expr: sum without (cause) (rate(segue_store_request_failures_total{cause="failed"}[5m])) / (sum without (operation) (rate(segue_store_requests_total[5m])) + 0.001) > 0.2
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over a fifth of the requests to the store fail. Remote reads wait, and the local disk fills.
      - alert: SegueStoreThrottling
        expr: rate(segue_store_request_failures_total{cause="throttled"}[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The store is limiting the request rate.
      - alert: SegueCopiesFailing
        expr: rate(segue_topic_copy_errors_total[5m]) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Segments are not being tiered, so the local disk fills.
      - alert: SegueDeletesFailing
        expr: rate(segue_topic_delete_errors_total[5m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Retention cannot delete from the store.
      - alert: SegueCopyLagGrowing
        expr: deriv(segue_kafka_remote_copy_lag_bytes[30m]) > 0 and segue_kafka_remote_copy_lag_bytes > 10737418240
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over 10 GiB waits to be tiered, and it grows.
      - alert: SegueRemoteReadsQueued
        expr: segue_kafka_remote_reader_queue > 50
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Remote fetches wait for a thread. Raise remote.log.reader.threads, or rsm.config.memory.
