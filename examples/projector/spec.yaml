models:
  assistant:
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    targets: {ttft: 60s, itl: 1s}
    engine: {kind: cpu, dtype: float32}  # many CPUs only emulate bfloat16
    cache: {cpu: 512Mi}
    vision:
      projectors: {full: ./full, compact: ./compact}
