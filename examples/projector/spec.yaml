models:
  assistant:
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    targets: {ttft: 60s, itl: 1s}
    engine: {kind: cpu}
    cache: {cpu: 512Mi}
    vision:
      projectors: {full: ./full, compact: ./compact}
