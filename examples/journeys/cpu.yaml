models:
  journeys:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    targets: {ttft: 30s, itl: 1s}
    engine: {kind: cpu, dtype: float32}  # many CPUs only emulate bfloat16
    cache: {cpu: 512Mi}
    batch: {}
