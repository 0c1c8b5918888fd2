apiVersion: v2
name: trimtab
description: Disaggregated LLM serving, with prefill and decode pools of vLLM workers that hold their SLOs on the fewest GPUs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
