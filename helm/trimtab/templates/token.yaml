{{- if include "trimtab.enabled" . }}
{{- if not .Values.kubernetes.controller.tokenSecret }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "trimtab.tokenSecret" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "trimtab.tokenSecret" . }}
  labels: {{- include "trimtab.labels" . | nindent 4 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 40 | b64enc) $existing }}
{{- end }}
{{- end }}
