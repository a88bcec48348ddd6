# Prometheus's alert rules for a job under `muster run --metrics`. Every host serves the whole job's
# figures, so each rule takes one value for each Prometheus job.
groups:
  - name: muster
    rules:
      - alert: MusterNoProgress
        expr: min by (job) (muster_progress_age_seconds) > 900
        labels: {severity: page}
        annotations: {summary: "{{ $labels.job }} has made no new step for 15 minutes."}
      - alert: MusterGone
        expr: >
          max by (job) (max_over_time(muster_hosts[1h])) unless max by (job) (muster_hosts)
        for: 5m
        labels: {severity: page}
        annotations: {summary: "No launcher of {{ $labels.job }} answers. See muster status."}
      - alert: MusterStoreBehind
        expr: min by (job) (muster_persistent_step_age_seconds) > 6 * 3600
        labels: {severity: warning}
        annotations: {summary: "The newest stored step of {{ $labels.job }} is six hours old."}
      - alert: MusterRestartsOften
        expr: >
          max by (job) (sum by (job, instance)
          (increase(muster_restarts_total{cause!~"drained|requested|grow"}[1h]))) > 5
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job }} has failed over five times in an hour."}
      - alert: MusterStraggler
        expr: max by (job) (muster_stragglers) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A slow host holds {{ $labels.job }} up. See muster status."}
      - alert: MusterSkipsBatches
        expr: max by (job) (delta(muster_skipped_batches[1h])) > 10
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job }} has skipped over ten batches in an hour."}
