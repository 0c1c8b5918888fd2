# One pool whose workers both read prompts and write answers. It needs no fast link between GPUs.
models:
  assistant:
    source: Qwen/Qwen3-8B
    targets: {ttft: 2s, itl: 50ms}
    pools:
      aggregated: {min: 1, max: 4}
    cache: {cpu: 128Gi}
