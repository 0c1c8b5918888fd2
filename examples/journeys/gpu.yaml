# A fleet whose main work is the daily batch, so the batch may grow the pools. This spec has not run on GPUs.
gpuBudget: 100
models:
  base:
    source: Qwen/Qwen3-4B-Instruct-2507
    targets: {ttft: 10s, itl: 100ms}
    engine: {maxModelLen: 8192}
    pools:
      prefill: {max: 70}
      decode: {max: 50}
    adapters: {journeys: your-organization/journeys-lora}
    batch: {growsPools: true}
