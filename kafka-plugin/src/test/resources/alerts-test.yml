rule_files: [../../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      # One broker is in trouble, and the other has had one failed copy.
      - {series: 'segue_unreadable_fetches_total{instance="bad"}', values: 0+1x90}
      - {series: 'segue_refused_writes_total{instance="bad"}', values: 0+1x90}
      - {series: 'segue_backup_lag_seconds{instance="bad"}', values: 0+60x90}
      - {series: 'segue_backup_missed_offsets_total{instance="bad"}', values: 0+1x90}
      - {series: 'segue_store_requests_total{instance="bad",operation="get"}', values: 0+600x90}
      - {series: 'segue_store_request_failures_total{instance="bad",cause="failed"}', values: 0+300x90}
      - {series: 'segue_store_request_failures_total{instance="bad",cause="throttled"}', values: 0+300x90}
      - {series: 'segue_topic_copy_errors_total{instance="bad"}', values: 0+2x90}
      - {series: 'segue_topic_delete_errors_total{instance="bad"}', values: 0+2x90}
      - {series: 'segue_kafka_remote_copy_lag_bytes{instance="bad"}', values: 0+1000000000x90}
      - {series: 'segue_kafka_remote_reader_queue{instance="bad"}', values: 100+0x90}
      - {series: 'segue_topic_copy_errors_total{instance="good"}', values: 0+0x77 1+0x12}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples: [{labels: '{instance="bad"}', value: 10}]
