# Every replica reports its service's tables and queues, so gauges take the maximum rather than the sum.
# The ages leave out what waits on purpose: work that is paused, held, at its limit or left to a newer release. They
# count anew from the end of a pause or a hold.
groups:
  - name: orderflow
    rules:
      - alert: OutboxOldestUnpublished
        expr: max by (service) (outbox_oldest_unpublished_age_seconds) > 60
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.service }} has an event that is unpublished after a minute"
          runbook: docs/runbook.md#events-are-not-leaving

      - alert: OutboxPublishFailures
        expr: sum by (service) (increase(outbox_publish_failures_total[2m])) > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.service }} keeps failing to publish"
          runbook: docs/runbook.md#events-are-not-leaving

      - alert: OutboxFailedMessages
        expr: max by (service) (outbox_failed_messages) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.service }} has events that cannot be sent"
          runbook: docs/runbook.md#an-outbox-message-has-failed

      # A large replay takes long, so it is judged by its progress and not by its age.
      - alert: ReplayStuck
        expr: |
          max by (service) (outbox_oldest_replay_age_seconds) > 300
          and max by (service) (outbox_replaying_messages) >= max by (service) (outbox_replaying_messages offset 2m)
        labels: {severity: ticket}
        annotations:
          summary: "A replay from {{ $labels.service }} has stopped moving"
          runbook: docs/runbook.md#events-are-not-leaving

      - alert: BrokerBlocked
        expr: max by (service) (broker_blocked) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "The broker of {{ $labels.service }} has a memory or disk alarm"
          runbook: docs/runbook.md#events-are-not-leaving

      - alert: InboxFailedMessages
        expr: max by (service) (inbox_failed_messages) > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.service }} has events that it could not apply"
          runbook: docs/runbook.md#an-inbox-message-has-failed

      - alert: InboxWaitingTooLong
        expr: max by (service) (inbox_oldest_gap_age_seconds > 300 or inbox_oldest_retrying_age_seconds > 300)
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.service }} has an event that has waited after a gap, or kept failing, for five minutes"
          runbook: docs/runbook.md#a-message-waits-too-long

      # What has waited behind a repaired event is old at once, so it has a minute to go.
      - alert: InboxBacklog
        expr: max by (service) (inbox_oldest_due_age_seconds) > 300
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.service }} has an event that has waited five minutes for its turn"
          runbook: docs/runbook.md#work-is-overdue

      - alert: InboxStalled
        expr: max by (service) (inbox_stalled_seconds) > 120
        labels: {severity: page}
        annotations:
          summary: "A consumer of {{ $labels.service }} holds messages and makes no progress"
          runbook: docs/runbook.md#a-consumer-has-stalled

      - alert: JobsFailed
        expr: max by (service) (jobs_failed) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.service }} has jobs that failed"
          runbook: docs/runbook.md#a-job-has-failed

      - alert: JobsKeepRetrying
        expr: max by (service) (jobs_oldest_retrying_age_seconds) > 300
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.service }} has a job that has been retrying for five minutes"
          runbook: docs/runbook.md#jobs-keep-retrying

      # Jobs at their limit are due for a moment between one's end and the next one's start.
      - alert: JobsOverdue
        expr: max by (service) (jobs_oldest_due_age_seconds) > 300
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.service }} has a job that has been due for five minutes"
          runbook: docs/runbook.md#work-is-overdue

      - alert: PauseForgotten
        expr: max by (service, type) (inbox_paused_seconds > 3600 or jobs_paused_seconds > 3600)
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.type }} has been paused on {{ $labels.service }} for an hour"
          runbook: docs/runbook.md#a-pause-was-forgotten

      # The count leaves out a letter while someone is looking at it.
      - alert: DeadLetters
        expr: max by (service) (max_over_time(broker_dead_letters[2m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.service }} has dead letters"
          runbook: docs/runbook.md#there-are-dead-letters

      - alert: QueueNotDraining
        expr: |
          max by (service) (broker_queued_messages) > 0
          and max by (service) (broker_queued_messages) >= max by (service) (broker_queued_messages offset 2m)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "The queue of {{ $labels.service }} is not shrinking"
          runbook: docs/runbook.md#a-queue-is-not-draining

      - alert: RequestsRefused
        expr: sum by (service) (increase(http_requests_refused_total[2m])) > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.service }} keeps refusing requests because it is busy"
          runbook: docs/runbook.md#requests-are-refused

      - alert: DatabaseDiskFull
        expr: sum by (service) (increase(database_disk_full_errors_total[5m])) > 0
        labels: {severity: page}
        annotations:
          summary: "The disk of the database of {{ $labels.service }} is full"
          runbook: docs/runbook.md#the-disk-is-full

      - alert: DatabaseLongSnapshot
        expr: max by (service) (database_oldest_snapshot_age_seconds) > 120
        labels: {severity: ticket}
        annotations:
          summary: "A transaction has held back vacuum on the database of {{ $labels.service }} for two minutes"
          runbook: docs/runbook.md#a-snapshot-is-held-too-long

      - alert: MetricsMissing
        expr: |
          count by (service) (up{job="orderflow"}) unless count by (service) (outbox_oldest_unpublished_age_seconds)
          or absent(up{job="orderflow"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: 'Nothing reports on the outbox of {{ or $labels.service "any service" }}'
          runbook: docs/runbook.md#metrics-are-missing
