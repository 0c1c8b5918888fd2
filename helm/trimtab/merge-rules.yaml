# Generated from orchestrator/backends/kubernetes/template.py.
keys:
  containers: name
  initContainers: name
  env: name
  volumes: name
  imagePullSecrets: name
  resourceClaims: name
  schedulingGates: name
  volumeMounts: mountPath
  volumeDevices: devicePath
  ports: containerPort
  hostAliases: ip
  topologySpreadConstraints: topologyKey
oneSource:
- env
- volumes
