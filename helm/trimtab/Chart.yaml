# Generated, with the version from orchestrator/__init__.py.
apiVersion: v2
name: trimtab
description: Disaggregated LLM serving that holds your latency targets on the fewest
  GPUs
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: '>=1.30.0-0'
