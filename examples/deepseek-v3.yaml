# DeepSeek-V3 on H200 nodes. A decode worker spans two nodes, and its sixteen ranks share out the experts.
models:
  assistant:
    source: deepseek-ai/DeepSeek-V3
    targets: {ttft: 4s, itl: 60ms}
    engine: {maxModelLen: 32768}
    pools:
      prefill: {gpu: h200, gpus: 8, max: 4}
      decode: {gpu: h200, gpus: 16, nodes: 2, dataParallel: 16, expertParallel: true, max: 2}
    simulated: {startup: 10m}
