# A small real model on the CPU, with both cache tiers: trimtab up examples/cpu.yaml
models:
  assistant:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    targets: {ttft: 10s, itl: 500ms}
    engine: {kind: cpu, dtype: float32}  # many CPUs only emulate bfloat16
    cache:
      cpu: 512Mi
      disk: {size: 2Gi, path: ~/.cache/trimtab/kv}
