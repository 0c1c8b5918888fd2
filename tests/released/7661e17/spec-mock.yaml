models:
  m:
    source: org/model
    targets: {ttft: 2s, itl: 50ms}
    engine: {kind: mock}
