# For `plan --gpu`, with trace.csv. It names no hardware: that is the question.
models:
  assistant:
    source: Qwen/Qwen3-32B
    targets: {ttft: 3s, itl: 50ms}
    engine: {maxModelLen: 40960}
    pools:
      prefill: {max: 16}
      decode: {max: 16}
