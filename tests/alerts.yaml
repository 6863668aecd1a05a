# For `promtool test rules`: each alert fires on the trouble that it names, and none fires without it.
rule_files: [../deploy/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: changeover_oldest_hold_seconds, values: "0x10 8000x10 stale"}
      - {series: 'changeover_operations_total{kind="rayjob",operation="suspend",outcome="failed"}', values: "0x10 1x10"}
      - {series: changeover_forced_drains_total, values: "0x10 1x10"}
      - {series: changeover_cut_checkpoints_total, values: "0x10 1x10"}
      - {series: 'changeover_loop_problems{loop="recovery",watched_namespace="a"}', values: "0x6 1 1 0 0 1x10 stale"}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 9m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="ChangeoverHoldIsOld"}', value: 1}
          - {labels: '{alertname="ChangeoverCannotServe"}', value: 1}
          - {labels: '{alertname="ChangeoverOperationFailed"}', value: 1}
          - {labels: '{alertname="ChangeoverCutRequests"}', value: 1}
          - {labels: '{alertname="ChangeoverCutCheckpoint"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{alertname="ChangeoverHasNoWorker"}', value: 1}]
