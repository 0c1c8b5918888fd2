# Dynamo's real frontend and router with simulated workers, for load tests: trimtab up examples/mock.yaml
models:
  assistant:
    source: HuggingFaceTB/SmolLM2-135M-Instruct  # nothing of it is downloaded
    targets: {ttft: 1s, itl: 50ms}
    engine: {kind: mock}
