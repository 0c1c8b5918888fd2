{{- if include "trimtab.enabled" . }}
{{- $gateway := .Values.gateway | default dict }}
{{- $isOutside := or $gateway.ingress $gateway.httpRoute (has (toString ($gateway.service).type) (list "NodePort" "LoadBalancer")) }}
{{- if and $isOutside (not $gateway.keysSecret) (ne (toString $gateway.anonymous) "true") }}
{{- fail "gateway: anyone could use the API; set gateway.keysSecret, or gateway.anonymous: true if that is meant" }}
{{- end }}
{{- with $gateway.ingress }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "trimtab.prefix" $ }}-gateway
  labels: {{- include "trimtab.labels" $ | nindent 4 }}
  annotations:
    {{- range $name, $value := .annotations }}
    {{ quote $name }}: {{ quote $value }}
    {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}]
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: {{ include "trimtab.prefix" $ }}-gateway, port: {number: 8000}}}}
{{- end }}
{{- with $gateway.httpRoute }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ include "trimtab.prefix" $ }}-gateway
  labels: {{- include "trimtab.labels" $ | nindent 4 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  hostnames: {{ .hostnames | default list | toJson }}
  rules:
    - backendRefs: [{name: {{ include "trimtab.prefix" $ }}-gateway, port: 8000}]
      timeouts: {request: 0s}
{{- end }}
{{- end }}
