groups:
  - name: trimtab
    rules:
      - alert: TrimtabNoLeader
        expr: absent(trimtab_leader{OURS} == 1)
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "No controller acts. Serving goes on, but nothing scales."}
      - alert: TrimtabSpecRefused
        expr: trimtab_spec_refused{OURS} == 1
        labels: {severity: warning}
        annotations: {summary: "The newest spec is refused. The events say why."}
      - alert: TrimtabTargetsMissed
        # It must be missed now, and for most of the last quarter of an hour. A mean would stay low long after a dip.
        expr: >-
          (trimtab_attainment_estimate{OURS} < trimtab_attainment_target{OURS}) and on (model)
          sum by (model) (count_over_time((trimtab_attainment_estimate{OURS} < trimtab_attainment_target{OURS})[15m:1m])) >= 10
        keep_firing_for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model }} misses its latency targets."}
      - alert: TrimtabRequestsFailing
        expr: trimtab_requests_failing{OURS} == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Most requests for {{ $labels.model }} fail."}
      - alert: TrimtabGatewayFault
        expr: trimtab_gateway_faults{OURS} > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A gateway is missing, cut off or behind, or has no key to accept. `status` says which."}
      - alert: TrimtabSharedCacheOut
        expr: trimtab_shared_cache_out{OURS} == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} serves without its shared cache. `status` says why."}
      - alert: TrimtabPoolHeld
        expr: trimtab_pool_reason{OURS,reason=~"no metrics|at max|GPU budget|no room|target out of reach"} == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }}/{{ $labels.role }} is held back: {{ $labels.reason }}."}
      - alert: TrimtabPoolEmpty
        expr: trimtab_pool_workers{OURS,state="ready"} == 0 and ignoring (state) trimtab_pool_workers{OURS,state="desired"} > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model }} has no ready {{ $labels.role }} worker."}
      - alert: TrimtabProblem
        expr: trimtab_problems{OURS} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A pod cannot start, or an object cannot be written. The events say which."}
      - alert: TrimtabUpgradeFailed
        expr: trimtab_upgrade_failed{OURS} == 1
        labels: {severity: warning}
        annotations: {summary: "The upgrade of {{ $labels.model }} is given up, and the old pools serve. The events say why."}
      - alert: TrimtabUpgradeStuck
        expr: trimtab_revisions{OURS} > 1
        for: 2h
        labels: {severity: warning}
        annotations: {summary: "The upgrade of {{ $labels.model }} does not finish."}
