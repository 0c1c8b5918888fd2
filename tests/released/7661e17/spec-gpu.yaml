# One machine with eight 80 GB GPUs and an NVMe disk.
gpuBudget: 8
models:
  assistant:
    source: Qwen/Qwen3-32B
    targets: {ttft: 2s, itl: 50ms, attainment: 0.95}
    engine: {kind: gpu, maxModelLen: 32768}
    pools:
      prefill:
        max: 3
        gpus: 2
        memory: 256Gi
        args: [--max-num-batched-tokens=16384]
      decode:
        max: 3
        gpus: 2
    cache:
      cpu: 192Gi
      disk: {size: 1Ti, path: /mnt/nvme}
