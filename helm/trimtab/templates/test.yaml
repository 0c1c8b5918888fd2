{{- $controller := .Values.kubernetes.controller }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-verify
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  nodeSelector: {{ $controller.nodeSelector | default dict | toJson }}
  tolerations: {{ $controller.tolerations | default list | toJson }}
  imagePullSecrets:
    {{- range .Values.kubernetes.imagePullSecrets }}
    - name: {{ quote . }}
    {{- end }}
  securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: main
      image: {{ quote $controller.image }}
      command: [trimtab, verify, --controller, "{{ .Release.Name }}-controller:9000"]
      env:
        - {name: TRIMTAB_TOKEN, valueFrom: {secretKeyRef: {name: {{ include "trimtab.tokenSecret" . | quote }}, key: token}}}
        {{- if $controller.tlsSecret }}
        - {name: TRIMTAB_CA, value: /run/trimtab/tls/ca.crt}
        {{- end }}
      securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  {{- with $controller.tlsSecret }}
      volumeMounts: [{name: tls, mountPath: /run/trimtab/tls}]
  volumes: [{name: tls, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}]
  {{- end }}
