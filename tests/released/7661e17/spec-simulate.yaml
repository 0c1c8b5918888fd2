# For `simulate` and `plan`, with trace.csv: a made-up half hour in which load quadruples and falls back.
gpuBudget: 32
models:
  assistant:
    source: Qwen/Qwen3-8B
    targets: {ttft: 2s, itl: 50ms}
    engine: {maxModelLen: 40960}
    pools:
      prefill: {min: 2, max: 16}
      decode: {min: 3, max: 16}
    simulated:
      gpu: l40s
      startup: 60s
      tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # all that `up --engine mock` downloads
