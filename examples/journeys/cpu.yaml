models:
  journeys:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    targets: {ttft: 30s, itl: 1s}
    engine: {kind: cpu}
    cache: {cpu: 512Mi}
    batch: {}
