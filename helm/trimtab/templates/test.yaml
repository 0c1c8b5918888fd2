{{- define "trimtab.testPod" -}}
{{- $tls := .Values.kubernetes.controller.tlsSecret }}
metadata:
  name: {{ include "trimtab.prefix" . }}-verify
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  containers:
    - name: main
      command: [trimtab, verify, --controller, "{{ include "trimtab.prefix" . }}-controller:9000"]
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 512Mi}
      env:
        - {name: TRIMTAB_TOKEN, valueFrom: {secretKeyRef: {name: {{ include "trimtab.tokenSecret" . | quote }}, key: token}}}
  {{- with $tls }}
        - {name: TRIMTAB_CA, value: /run/trimtab/tls/ca.crt}
      volumeMounts: [{name: tls, mountPath: /run/trimtab/tls}]
  volumes: [{name: tls, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}]
  {{- end }}
{{- end }}

{{- if include "trimtab.enabled" . }}
apiVersion: v1
kind: Pod
{{ include "trimtab.pod" (dict "root" . "own" (include "trimtab.testPod" . | fromYaml) "selector" dict "alone" true) | fromJson | toYaml }}
{{- end }}
