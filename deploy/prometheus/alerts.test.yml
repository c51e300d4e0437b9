# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a broker outage fires once for two replicas, and clears
    interval: 1m
    input_series:
      - {series: 'up{job="orderflow", service="orders"}', values: 1x20}
      - {series: 'outbox_oldest_unpublished_age_seconds{service="orders", instance="a"}', values: 0+60x9 0x10}
      - {series: 'outbox_oldest_unpublished_age_seconds{service="orders", instance="b"}', values: 0+60x9 0x10}
      - {series: 'outbox_publish_failures_total{service="orders"}', values: 0+12x9 108x10}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, service) (ALERTS{alertstate="firing"})', eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 3m
        exp_samples: [{labels: '{alertname="OutboxOldestUnpublished", service="orders"}', value: 1}]
      - expr: *firing
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="OutboxOldestUnpublished", service="orders"}', value: 1}
          - {labels: '{alertname="OutboxPublishFailures", service="orders"}', value: 1}
      - {expr: *firing, eval_time: 14m, exp_samples: []}

  - name: stuck messages fire, and a queue that shrinks does not
    interval: 1m
    input_series:
      - {series: 'up{job="orderflow", service="orders"}', values: 1x20}
      - {series: 'outbox_oldest_unpublished_age_seconds{service="orders"}', values: 0x20}
      - {series: 'outbox_failed_messages{service="orders"}', values: 0 0 1x18}
      - {series: 'inbox_failed_messages{service="orders"}', values: 0 0 1x18}
      - {series: 'inbox_oldest_gap_age_seconds{service="orders"}', values: 0+60x20}
      - {series: 'inbox_oldest_gap_age_seconds{service="warehouse"}', values: 0x20}
      - {series: 'inbox_oldest_retrying_age_seconds{service="warehouse"}', values: 0+60x20}
      - {series: 'broker_dead_letters{service="orders"}', values: 0 0 3x18}
      - {series: 'broker_queued_messages{service="orders"}', values: 9000-400x20}
      - {series: 'broker_queued_messages{service="warehouse"}', values: 5x20}
      - {series: 'broker_queued_messages{service="idle"}', values: 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="OutboxFailedMessages", service="orders"}', value: 1}
          - {labels: '{alertname="InboxFailedMessages", service="orders"}', value: 1}
          - {labels: '{alertname="InboxWaitingTooLong", service="orders"}', value: 1}
          - {labels: '{alertname="InboxWaitingTooLong", service="warehouse"}', value: 1}
          - {labels: '{alertname="DeadLetters", service="orders"}', value: 1}
          - {labels: '{alertname="QueueNotDraining", service="warehouse"}', value: 1}

  - name: a replay fires only when it has stopped moving
    interval: 1m
    input_series:
      - &up {series: 'up{job="orderflow", service="orders"}', values: 1x20}
      - &calm {series: 'outbox_oldest_unpublished_age_seconds{service="orders"}', values: 0x20}
      - {series: 'outbox_oldest_replay_age_seconds{service="orders"}', values: 0+60x14 0x5}
      - {series: 'outbox_replaying_messages{service="orders"}', values: 9000-1000x8 1000x5 0x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 8m, exp_samples: []}
      - {expr: *firing, eval_time: 11m, exp_samples: [{labels: '{alertname="ReplayStuck", service="orders"}', value: 1}]}
      - {expr: *firing, eval_time: 16m, exp_samples: []}

  - name: one stalled consumer of two fires, and a slow batch does not
    interval: 1m
    input_series:
      - *up
      - *calm
      - {series: 'inbox_stalled_seconds{service="orders", instance="a"}', values: 0 8 30 0 0+60x5 0x5}
      - {series: 'inbox_stalled_seconds{service="orders", instance="b"}', values: 0x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - {expr: *firing, eval_time: 7m, exp_samples: [{labels: '{alertname="InboxStalled", service="orders"}', value: 1}]}
      - {expr: *firing, eval_time: 11m, exp_samples: []}

  - name: failed and overdue jobs fire, and clear
    interval: 1m
    input_series:
      - *up
      - *calm
      - {series: 'jobs_failed{service="orders"}', values: 0 0 0 2x5 0x5}
      - {series: 'jobs_oldest_due_age_seconds{service="orders"}', values: 0+60x8 0x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - {expr: *firing, eval_time: 4m, exp_samples: [{labels: '{alertname="JobsFailed", service="orders"}', value: 1}]}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="JobsFailed", service="orders"}', value: 1}
          - {labels: '{alertname="JobsOverdue", service="orders"}', value: 1}
      - {expr: *firing, eval_time: 10m, exp_samples: []}

  - name: a lasting alarm or overload fires, a short one does not, and a look does not clear the dead letters
    interval: 1m
    input_series:
      - *up
      - *calm
      - {series: 'broker_blocked{service="orders"}', values: 0 1 0x6 1x10}
      - {series: 'http_requests_refused_total{service="orders"}', values: 0 50x6 50+50x12}
      - {series: 'broker_dead_letters{service="orders"}', values: 0x9 1x5 0 1}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="BrokerBlocked", service="orders"}', value: 1}
          - {labels: '{alertname="RequestsRefused", service="orders"}', value: 1}
          - {labels: '{alertname="DeadLetters", service="orders"}', value: 1}

  - name: jobs that keep retrying fire though none has failed or is overdue, and those that soon succeed do not
    interval: 1m
    input_series:
      - {series: 'up{job="orderflow", service="orders"}', values: 1x20}
      - {series: 'outbox_oldest_unpublished_age_seconds{service="orders"}', values: 0x20}
      - {series: 'jobs_failed{service="orders"}', values: 0x20}
      - {series: 'jobs_oldest_due_age_seconds{service="orders"}', values: 0x20}
      - {series: 'jobs_oldest_retrying_age_seconds{service="orders"}', values: 0+60x9 0x10}
      - {series: 'jobs_oldest_retrying_age_seconds{service="warehouse"}', values: 40x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples: [{labels: '{alertname="JobsKeepRetrying", service="orders"}', value: 1}]
      - {expr: *firing, eval_time: 10m, exp_samples: []}

  - name: a pause fires after an hour, and hides no other type's trouble
    interval: 1m
    input_series:
      - {series: 'up{job="orderflow", service="orders"}', values: 1x70}
      - {series: 'outbox_oldest_unpublished_age_seconds{service="orders"}', values: 0x70}
      - {series: 'jobs_paused_seconds{service="orders", type="mail.v1"}', values: 0+60x70}
      - {series: 'jobs_oldest_due_age_seconds{service="orders"}', values: 0x20 400x5 0x45}
      - {series: 'inbox_paused_seconds{service="warehouse", type="a.v1", instance="a"}', values: 0+60x70}
      - {series: 'inbox_paused_seconds{service="warehouse", type="a.v1", instance="b"}', values: 0+60x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 23m
        exp_samples: [{labels: '{alertname="JobsOverdue", service="orders"}', value: 1}]
      - {expr: *firing, eval_time: 60m, exp_samples: []}
      - expr: *firing
        eval_time: 61m
        exp_samples:
          - {labels: '{alertname="PauseForgotten", service="orders"}', value: 1}
          - {labels: '{alertname="PauseForgotten", service="warehouse"}', value: 1}

  - name: a backlog is not taken for a gap, and work that is due for one scrape fires nothing
    interval: 1m
    input_series:
      - *up
      - *calm
      - {series: 'inbox_oldest_gap_age_seconds{service="orders"}', values: 0x20}
      - {series: 'inbox_oldest_due_age_seconds{service="orders"}', values: 0 0 900 0+60x17}
      - {series: 'inbox_oldest_waiting_age_seconds{service="orders"}', values: 0 0 900 0+60x17}
      - {series: 'jobs_oldest_due_age_seconds{service="orders"}', values: 0 0 900 0x17}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - {expr: *firing, eval_time: 11m, exp_samples: [{labels: '{alertname="InboxBacklog", service="orders"}', value: 1}]}

  - name: a disk that is full for a moment fires, and so does a report of four minutes
    interval: 1m
    input_series:
      - {series: 'up{job="orderflow", service="orders"}', values: 1x20}
      - {series: 'outbox_oldest_unpublished_age_seconds{service="orders"}', values: 0x20}
      - {series: 'database_disk_full_errors_total{service="orders"}', values: 0 0 0 900x17}
      - {series: 'database_oldest_snapshot_age_seconds{service="warehouse"}', values: 0+60x4 0x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="DatabaseDiskFull", service="orders"}', value: 1}
          - {labels: '{alertname="DatabaseLongSnapshot", service="warehouse"}', value: 1}
      - {expr: *firing, eval_time: 9m, exp_samples: []}

  - name: a service that is down, or cannot read its database, is not taken for healthy
    interval: 1m
    input_series:
      - {series: 'up{job="orderflow", service="orders"}', values: 1x10}
      - {series: 'outbox_oldest_unpublished_age_seconds{service="orders"}', values: 0 0 stale}
      - {series: 'up{job="orderflow", service="warehouse"}', values: 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="MetricsMissing", service="orders"}', value: 1}
          - {labels: '{alertname="MetricsMissing", service="warehouse"}', value: 1}

  - name: nothing is scraped at all
    interval: 1m
    alert_rule_test:
      - alertname: MetricsMissing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: orderflow, severity: page}
            exp_annotations:
              summary: Nothing reports on the outbox of any service
              runbook: docs/runbook.md#metrics-are-missing
