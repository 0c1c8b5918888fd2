# The values are a trimtab spec; docs/reference.md has every key. These are the ones that templates read.
models: {}
kubernetes:
  controller:
    image: trimtab-controller:0.2.0
    replicas: 2
    nodeSelector: {}
    tolerations: []
  networkPolicy: true
  monitoring:
    podMonitor: false
    alerts: false
    dashboard: false
    namespace: monitoring
    labels: {}
