groups:
  - name: changeover
    rules:
      - alert: ChangeoverHasNoWorker
        expr: absent(changeover_oldest_hold_seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Changeover worker is running, so nothing new starts and guarded objects get no care.
      - alert: ChangeoverHoldIsOld
        expr: max(changeover_oldest_hold_seconds) > 2 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An operation has held its object for over two hours. Run `changeover doctor -A`.
      - alert: ChangeoverCannotServe
        expr: max by (loop, watched_namespace) (changeover_loop_problems) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.loop }} loop cannot serve {{ $labels.watched_namespace }}, or an object in it. A worker's /readyz says why."
      - alert: ChangeoverOperationFailed
        expr: sum by (kind, operation) (increase(changeover_operations_total{outcome="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.operation }} of a {{ $labels.kind }} failed. Its Event says why."
      - alert: ChangeoverCutRequests
        expr: sum(increase(changeover_forced_drains_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A drain reached its deadline with connections open, or without being able to count them.
      - alert: ChangeoverCutCheckpoint
        expr: sum(increase(changeover_cut_checkpoints_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A job was still saving at its deadline. Give it more time.
