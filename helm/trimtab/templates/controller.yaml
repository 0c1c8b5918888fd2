{{- define "trimtab.controllerPod" -}}
{{- $controller := .Values.kubernetes.controller }}
spec:
  serviceAccountName: {{ include "trimtab.prefix" . }}-controller
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "trimtab.controllerSelector" . | nindent 10 }}
  containers:
    - name: main
      command: [python, -P, -m, orchestrator.control.in_cluster, {{ quote .Release.Name }}]
      env:
        - {name: DYN_DISCOVERY_BACKEND, value: kubernetes}
        - {name: DYN_LOG, value: warn}
        - {name: HOME, value: /var/cache/scratch}
        - {name: TMPDIR, value: /var/cache/scratch}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
        - {name: TRIMTAB_TOKEN, valueFrom: {secretKeyRef: {name: {{ include "trimtab.tokenSecret" . | quote }}, key: token}}}
        {{- if $controller.tlsSecret }}
        - {name: TRIMTAB_TLS, value: /run/trimtab/tls}
        {{- end }}
        {{- if and .Values.kubernetes.hubTokenSecret (include "trimtab.asksHub" .) }}
        - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote .Values.kubernetes.hubTokenSecret }}, key: HF_TOKEN, optional: true}}}
        {{- end }}
      {{- with .Values.kubernetes.registrySecret }}
      envFrom: [{secretRef: {name: {{ quote . }}, optional: true}}]
      {{- end }}
      ports:
        - {name: xds, containerPort: 9001}
        - {name: records, containerPort: 9002}
        - {name: verify, containerPort: 9003}
        - {name: control, containerPort: 9000}
        - {name: metrics, containerPort: 9090}
      readinessProbe: {httpGet: {path: /ready, port: 9090}, periodSeconds: 2, timeoutSeconds: 5}
      livenessProbe: {httpGet: {path: /live, port: 9090}, timeoutSeconds: 5, failureThreshold: 6}
      resources:
        requests: {cpu: 250m, memory: 512Mi}
        limits: {memory: 1Gi}
      volumeMounts:
        - {name: scratch, mountPath: /var/cache/scratch}  # for the registries' clients
        {{- if $controller.tlsSecret }}
        - {name: tls, mountPath: /run/trimtab/tls, readOnly: true}
        {{- end }}
  volumes:
    - {name: scratch, emptyDir: {sizeLimit: 100Mi}}
    {{- with $controller.tlsSecret }}
    - {name: tls, secret: {secretName: {{ quote . }}}}
    {{- end }}
{{- end }}

{{- if include "trimtab.enabled" . }}
{{- $name := printf "%s-controller" (include "trimtab.prefix" .) }}
{{- $selector := include "trimtab.controllerSelector" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "trimtab.controllerLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.kubernetes.controller.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  template: {{- include "trimtab.pod" (dict "root" . "own" (include "trimtab.controllerPod" . | fromYaml) "selector" $selector) | fromJson | toYaml | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "trimtab.controllerLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "trimtab.controllerLabels" . | nindent 4 }}
spec:
  selector:
    {{- include "trimtab.controllerSelector" . | nindent 4 }}
    trimtab.dev/leader: "true"
  ports:
    - {name: control, port: 9000, appProtocol: grpc}
    - {name: xds, port: 9001, appProtocol: grpc}
    - {name: records, port: 9002}
    - {name: verify, port: 9003, appProtocol: grpc}
    - {name: release, port: 9090}
{{- end }}
