apiVersion: v2
name: trimtab
description: Prefill and decode pools of vLLM workers that hold their latency targets on the fewest GPUs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
