# For `simulate` and `plan`, with trace.csv: a made-up half hour in which load quadruples and falls back.
gpuBudget: 32
models:
  assistant:
    source: Qwen/Qwen3-8B
    targets: {ttft: 2s, itl: 50ms}
    pools:
      prefill: {max: 16, initial: 2}
      decode: {max: 16, initial: 2}
    simulated: {gpu: l40s, startup: 60s}
