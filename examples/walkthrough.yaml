# For docs/walkthrough.md, with walkthrough.csv: two minutes of made-up traffic. It names no hardware and no pools.
models:
  assistant:
    source: Qwen/Qwen3-8B
    targets: {ttft: 2s, itl: 50ms}
    engine: {maxModelLen: 16384}
