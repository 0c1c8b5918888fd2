{{- define "trimtab.gatePod" -}}
spec:
  serviceAccountName: {{ include "trimtab.prefix" . }}-worker
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      command:
        - python
        - -P
        - -m
        - orchestrator.control.gate
        - http://{{ include "trimtab.prefix" . }}-controller:9090/release
        - {{ include "trimtab.spec" . | sha256sum | quote }}
        - {{ .Values.kubernetes.waitFor | default "serving" }}
      readinessProbe: {httpGet: {path: /, port: 9090}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 1}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 64Mi}
{{- end }}

{{- if include "trimtab.enabled" . }}
{{- $selector := set (include "trimtab.selector" . | fromYaml) "app.kubernetes.io/component" "gate" }}
# Ready once the controller serves this spec, or has accepted it, so that whatever waits on the release waits for that.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "trimtab.prefix" . }}-gate
  labels:
    {{- include "trimtab.labels" . | nindent 4 }}
    app.kubernetes.io/component: gate
spec:
  replicas: 1
  revisionHistoryLimit: 1
  progressDeadlineSeconds: {{ eq (toString .Values.kubernetes.waitFor) "accepted" | ternary 600 14400 }}
  # With no pod left of the spec before, no tool can take its readiness for this one's.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ toJson $selector }}
  template: {{- include "trimtab.pod" (dict "root" . "own" (include "trimtab.gatePod" . | fromYaml) "selector" $selector "alone" true) | fromJson | toYaml | nindent 4 }}
{{- end }}
