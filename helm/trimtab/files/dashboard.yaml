title: TITLE
schemaVersion: 39
time: {from: now-3h, to: now}
templating:
  list: [{name: source, type: datasource, query: prometheus}]
panels:
  - &panel
    type: timeseries
    datasource: {uid: $source}
    title: Attainment (estimate)
    gridPos: {x: 0, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit}}
    targets:
      - {refId: A, expr: "trimtab_attainment_estimate{OURS}", legendFormat: "{{model}}"}
      - {refId: B, expr: "trimtab_attainment_target{OURS}", legendFormat: "{{model}} target"}
  - <<: *panel
    title: Requests
    gridPos: {x: 12, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: reqps}}
    targets:
      - {refId: A, expr: "trimtab_requests_per_second{OURS}", legendFormat: "{{model}}"}
  - <<: *panel
    title: Time to first token
    gridPos: {x: 0, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        expr: "histogram_quantile(0.95, sum by (model, le) (rate(dynamo_frontend_time_to_first_token_seconds_bucket{OURS}[2m])))"
        legendFormat: "{{model}} p95"
      - {refId: B, expr: "trimtab_ttft_target_seconds{OURS}", legendFormat: "{{model}} target"}
  - <<: *panel
    title: Time between tokens
    gridPos: {x: 12, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - {refId: A, expr: "trimtab_itl_seconds{OURS}", legendFormat: "{{model}} mean"}
      - {refId: B, expr: "trimtab_itl_target_seconds{OURS}", legendFormat: "{{model}} target"}
  - <<: *panel
    title: Workers
    gridPos: {x: 0, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - {refId: A, expr: "trimtab_pool_workers{OURS,state=~'desired|ready'}", legendFormat: "{{model}} {{role}} {{state}}"}
      - {refId: B, expr: "trimtab_gpus{OURS}", legendFormat: GPUs}
  - <<: *panel
    title: Waiting requests
    gridPos: {x: 12, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - {refId: A, expr: "trimtab_pool_waiting_requests{OURS}", legendFormat: "{{model}} {{role}}"}
