# A production-sized fleet: helm install trimtab helm/trimtab -f examples/kubernetes.yaml
gpuBudget: 128
models:
  assistant:
    source: Qwen/Qwen3-32B
    targets: {ttft: 2s, itl: 40ms}
    engine: {maxModelLen: 32768}
    pools:
      prefill:
        min: 2
        max: 32
        gpus: 2
        memory: 256Gi
        pod: &h100
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
          resources: {rdma/ib: 1}
      decode: {min: 2, max: 24, gpus: 4, pod: *h100}
    cache:
      cpu: 192Gi
      disk: {size: 1Ti, path: /mnt/nvme, volume: hostPath}
    simulated: {gpu: h100, startup: 3m}
kubernetes:
  controller: {image: registry.example.com/trimtab-controller:0.1.0}
  workerImage: registry.example.com/trimtab-worker:0.1.0
  modelCache: {hostPath: /var/cache/models}
