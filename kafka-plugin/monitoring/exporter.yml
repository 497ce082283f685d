# Rules for the Prometheus JMX exporter. If the broker has a rules file already, put these first in it.
#
# segue's own metrics keep the names that they have in the library, and all else starts with segue_ too,
# so no name collides with those of other rules.
rules:
  # The library, for the whole broker.
  - pattern: 'segue.kafka<type=StorageMetrics, name=Fetches, what=(\w+), result=(\w+)><>Count'
    name: segue_fetches_total
    type: COUNTER
    labels: {what: '$1', result: '$2'}
  - pattern: 'segue.kafka<type=StorageMetrics, name=PrefetchedBytes><>Count'
    name: segue_prefetched_bytes_total
    type: COUNTER
  - pattern: 'segue.kafka<type=StorageMetrics, name=PrefetchUsedBytes><>Count'
    name: segue_prefetch_used_bytes_total
    type: COUNTER
  - pattern: 'segue.kafka<type=StorageMetrics, name=PrefetchWastedBytes><>Count'
    name: segue_prefetch_wasted_bytes_total
    type: COUNTER
  - pattern: 'segue.kafka<type=StorageMetrics, name=Hedges, what=(\w+)><>Count'
    name: segue_hedges_total
    type: COUNTER
    labels: {what: '$1'}
  - pattern: 'segue.kafka<type=StorageMetrics, name=StoreRequests, operation=(\w+)><>Count'
    name: segue_store_requests_total
    type: COUNTER
    labels: {operation: '$1'}
  - pattern: 'segue.kafka<type=StorageMetrics, name=StoreRequestFailures, cause=(\w+)><>Count'
    name: segue_store_request_failures_total
    type: COUNTER
    labels: {cause: '$1'}
  - pattern: 'segue.kafka<type=StorageMetrics, name=RefusedWrites><>Count'
    name: segue_refused_writes_total
    type: COUNTER
  - pattern: 'segue.kafka<type=StorageMetrics, name=StoreBytes, direction=(\w+)><>Count'
    name: segue_store_bytes_total
    type: COUNTER
    labels: {direction: '$1'}
  - pattern: 'segue.kafka<type=StorageMetrics, name=UnreadableFetches><>Count'
    name: segue_unreadable_fetches_total
    type: COUNTER
  - pattern: 'segue.kafka<type=StorageMetrics, name=BackupLagSeconds><>Value'
    name: segue_backup_lag_seconds
    type: GAUGE
  - pattern: 'segue.kafka<type=StorageMetrics, name=BackupMissedOffsets><>Count'
    name: segue_backup_missed_offsets_total
    type: COUNTER
  - pattern: 'segue.kafka<type=StorageMetrics, name=HeldBytes><>Value'
    name: segue_held_bytes
    type: GAUGE
  - pattern: 'segue.kafka<type=StorageMetrics, name=OpenStreams><>Value'
    name: segue_open_streams
    type: GAUGE
  # The exporter has no histogram type, so these are counters: all waits, those of at most `le` seconds,
  # and their time.
  - pattern: 'segue.kafka<type=StorageMetrics, name=ReadWaitSeconds, place=(\w+)><>Count'
    name: segue_read_waits_total
    type: COUNTER
    labels: {place: '$1'}
  - pattern: 'segue.kafka<type=StorageMetrics, name=ReadWaitSeconds, place=(\w+), le=([\d.]+)><>Count'
    name: segue_read_waits_within_total
    type: COUNTER
    labels: {place: '$1', le: '$2'}
  - pattern: 'segue.kafka<type=StorageMetrics, name=ReadWaitSeconds, place=(\w+)><>Sum'
    name: segue_read_wait_seconds_total
    type: COUNTER
    labels: {place: '$1'}

  # Kafka's calls, by topic. `(other)` is there from the start, so the sum over topics is the total.
  - pattern: 'segue.kafka<type=TopicMetrics, name=FetchRequests, topic=([^,]+)><>Count'
    name: segue_topic_fetch_requests_total
    type: COUNTER
    labels: {topic: '$1'}
  - pattern: 'segue.kafka<type=TopicMetrics, name=FetchBytes, topic=([^,]+)><>Count'
    name: segue_topic_fetch_bytes_total
    type: COUNTER
    labels: {topic: '$1'}
  - pattern: 'segue.kafka<type=TopicMetrics, name=FetchSeconds, topic=([^,]+)><>Count'
    name: segue_topic_fetch_seconds_total
    type: COUNTER
    labels: {topic: '$1'}
  - pattern: 'segue.kafka<type=TopicMetrics, name=FetchErrors, topic=([^,]+)><>Count'
    name: segue_topic_fetch_errors_total
    type: COUNTER
    labels: {topic: '$1'}
  - pattern: 'segue.kafka<type=TopicMetrics, name=CopyRequests, topic=([^,]+)><>Count'
    name: segue_topic_copy_requests_total
    type: COUNTER
    labels: {topic: '$1'}
  - pattern: 'segue.kafka<type=TopicMetrics, name=CopyBytes, topic=([^,]+)><>Count'
    name: segue_topic_copy_bytes_total
    type: COUNTER
    labels: {topic: '$1'}
  - pattern: 'segue.kafka<type=TopicMetrics, name=CopyErrors, topic=([^,]+)><>Count'
    name: segue_topic_copy_errors_total
    type: COUNTER
    labels: {topic: '$1'}
  - pattern: 'segue.kafka<type=TopicMetrics, name=DeleteRequests, topic=([^,]+)><>Count'
    name: segue_topic_delete_requests_total
    type: COUNTER
    labels: {topic: '$1'}
  - pattern: 'segue.kafka<type=TopicMetrics, name=DeleteErrors, topic=([^,]+)><>Count'
    name: segue_topic_delete_errors_total
    type: COUNTER
    labels: {topic: '$1'}

  # Kafka's own view of tiering. The first rule that matches wins, so if your rules export these
  # already, leave these two out, and use your names in the alerts and the dashboard.
  - pattern: 'kafka.server<type=BrokerTopicMetrics, name=RemoteCopyLagBytes, topic=([^,]+)><>Value'
    name: segue_kafka_remote_copy_lag_bytes
    type: GAUGE
    labels: {topic: '$1'}
  - pattern: 'org.apache.kafka.storage.internals.log<type=RemoteStorageThreadPool, name=RemoteLogReaderTaskQueueSize><>Value'
    name: segue_kafka_remote_reader_queue
    type: GAUGE
