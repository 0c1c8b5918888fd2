{{- if include "trimtab.enabled" . }}
{{- if .Values.kubernetes.networkPolicy }}
# Dynamo's, NIXL's and the workers' own ports ask for no credentials, and carry prompts and KV.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "trimtab.prefix" $ }}-internal
  labels: {{- include "trimtab.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "trimtab.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "trimtab.selector" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "trimtab.prefix" $ }}-public
  labels: {{- include "trimtab.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "trimtab.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # By name, so that each is open only on the pods that have it.
    - ports: [{port: gateway}, {port: control}, {port: metrics}]
    - ports: [{port: http}]
      {{- $model := values .Values.models | first | default dict }}
      {{- $scalesToZero := false }}
      {{- range $model.pools }}{{ if eq (toString (. | default dict).min) "0" }}{{ $scalesToZero = true }}{{ end }}{{ end }}
      {{- if or (hasKey .Values "gateway") (gt (len .Values.models) 1) (hasKey $model "batch") $scalesToZero }}
      # The frontends ask for no key.
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.kubernetes.monitoring.namespace }}}
      {{- end }}
{{- end }}
{{- end }}
