{{/* Takes `root`, and what the pods must match beside the release's labels. */}}
{{- define "trimtab.pods" -}}
matchLabels: {{ include "trimtab.selector" .root | fromYaml | toJson }}
{{- with .components }}
matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: {{ toJson . }}}]
{{- end }}
{{- end }}

{{- if and (include "trimtab.enabled" .) .Values.kubernetes.networkPolicy }}
{{- $frontends := list "frontend" "batch" }}
{{- $dynamo := concat $frontends (list "encode" "prefill" "decode" "aggregated") }}
{{- $gateway := .Values.gateway | default dict }}
{{- $prometheus := dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Values.kubernetes.monitoring.namespace)) }}
{{- $from := dict }}
{{- range $name, $components := dict "dynamo" (append $dynamo "controller") "api" (list "gateway" "controller") "gateway" (list "gateway") "senders" (append $frontends "gateway") "verify" (list "verify") "gate" (list "gate") "controller" (list "controller") "prefill" (list "prefill" "aggregated") }}
{{- $_ := set $from $name (dict "podSelector" (include "trimtab.pods" (dict "root" $ "components" $components) | fromYaml) | toJson) }}
{{- end }}
# Ports go by name, so that each rule holds only on the pods that have the port. What no rule opens is closed.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "trimtab.prefix" $ }}-public
  labels: {{- include "trimtab.labels" . | nindent 4 }}
spec:
  podSelector: {{- include "trimtab.pods" (dict "root" .) | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: gateway}
        {{- if .Values.kubernetes.controller.tlsSecret }}
        - {port: control}
        {{- end }}
        {{- if and .Release.IsUpgrade (not $gateway.keysSecret) }}
        - {port: http}  # of an earlier release's frontends, which serve until the first gateway is ready
        {{- end }}
    - {ports: [{port: metrics}, {port: system}], from: [{{ toJson $prometheus }}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "trimtab.prefix" $ }}-controller
  labels: {{- include "trimtab.labels" . | nindent 4 }}
spec:
  podSelector: {{- include "trimtab.pods" (dict "root" . "components" (list "controller")) | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - {ports: [{port: xds}], from: [{{ $from.gateway }}]}
    - {ports: [{port: records}], from: [{{ $from.senders }}]}
    - {ports: [{port: verify}], from: [{{ $from.verify }}]}
    - {ports: [{port: metrics}], from: [{{ $from.gate }}]}
{{- if not .Values.kubernetes.databaseSecret }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "trimtab.prefix" $ }}-database
  labels: {{- include "trimtab.labels" . | nindent 4 }}
spec:
  podSelector: {{- include "trimtab.pods" (dict "root" . "components" (list "database")) | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - {ports: [{port: postgres}], from: [{{ $from.controller }}]}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "trimtab.prefix" $ }}-shared-cache
  labels: {{- include "trimtab.labels" . | nindent 4 }}
spec:
  podSelector: {{- include "trimtab.pods" (dict "root" . "components" (list "shared-cache")) | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    {{- $movable := set (include "trimtab.selector" . | fromYaml) "trimtab.dev/role-change" "true" }}
    - {ports: [{port: valkey}], from: [{{ $from.prefill }}, {podSelector: {matchLabels: {{ toJson $movable }}}}]}
---
# These ports ask for no credentials, and carry prompts and KV. Dynamo and NIXL pick theirs at random.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "trimtab.prefix" $ }}-internal
  labels: {{- include "trimtab.labels" . | nindent 4 }}
spec:
  podSelector: {{- include "trimtab.pods" (dict "root" . "components" $dynamo) | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - {ports: [{port: 8000}], from: [{{ $from.api }}]}
    - ports: [{port: 1, endPort: 7999}, {port: 8001, endPort: 65535}, {protocol: UDP}]
      from: [{{ $from.dynamo }}]
{{- end }}
