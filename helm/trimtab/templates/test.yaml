{{- define "trimtab.testPod" -}}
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
      command: [trimtab, verify, --controller, "{{ include "trimtab.prefix" . }}-controller:9003"]
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 512Mi}
      env:
        - {name: TRIMTAB_TOKEN, valueFrom: {secretKeyRef: {name: {{ include "trimtab.tokenSecret" . | quote }}, key: token}}}
        - {name: TRIMTAB_CA, value: /run/trimtab/certificates/ca.crt}
      volumeMounts: [{name: certificates, mountPath: /run/trimtab/certificates}]
  volumes:
    - name: certificates
      secret: {secretName: {{ include "trimtab.prefix" . }}-certificates, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}

{{- if include "trimtab.enabled" . }}
{{- $selector := set (include "trimtab.selector" . | fromYaml) "app.kubernetes.io/component" "verify" }}
apiVersion: v1
kind: Pod
{{ include "trimtab.pod" (dict "root" . "own" (include "trimtab.testPod" . | fromYaml) "selector" $selector "alone" true) | fromJson | toYaml }}
{{- end }}
