{{- if include "trimtab.enabled" . }}
{{- $monitoring := .Values.kubernetes.monitoring }}
{{- $labels := merge (include "trimtab.labels" . | fromYaml) ($monitoring.labels | default dict) }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "trimtab.selector" . | nindent 6 }}
  podTargetLabels: [app.kubernetes.io/instance]
  podMetricsEndpoints:
    - port: metrics
    - port: system
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  {{- $ours := printf "namespace=%q,app_kubernetes_io_instance=%q" .Release.Namespace .Release.Name }}
  {{- .Files.Get "files/alerts.yaml" | replace "OURS" $ours | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "trimtab.prefix" $ }}-dashboard
  labels:
    {{- include "trimtab.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  {{- $ours := printf "namespace='%s',app_kubernetes_io_instance='%s'" .Release.Namespace .Release.Name }}
  {{- $title := printf "trimtab %s/%s" .Release.Namespace .Release.Name }}
  trimtab-{{ .Release.Name }}.json: {{ .Files.Get "files/dashboard.yaml" | replace "OURS" $ours | replace "TITLE" $title | fromYaml | toJson | quote }}
{{- end }}
{{- end }}
