# Every replica reports its service's tables and queues, so gauges take the maximum rather than the sum.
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

      - alert: InboxFailedMessages
        expr: max by (service) (inbox_failed_messages) > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.service }} has events that it could not apply"
          runbook: docs/runbook.md#an-inbox-message-has-failed

      - alert: InboxWaitingTooLong
        expr: max by (service) (inbox_oldest_waiting_age_seconds > 300 or inbox_oldest_retrying_age_seconds > 300)
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.service }} has an event that is unapplied after five minutes"
          runbook: docs/runbook.md#a-message-waits-too-long

      - alert: DeadLetters
        expr: max by (service) (broker_dead_letters) > 0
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

      - alert: MetricsMissing
        expr: |
          count by (service) (up{job="orderflow"}) unless count by (service) (outbox_oldest_unpublished_age_seconds)
          or absent(up{job="orderflow"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: 'Nothing reports on the outbox of {{ or $labels.service "any service" }}'
          runbook: docs/runbook.md#metrics-are-missing
