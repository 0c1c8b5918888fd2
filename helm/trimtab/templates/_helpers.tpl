{{- define "trimtab.labels" -}}
app.kubernetes.io/name: trimtab
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "trimtab.controllerLabels" -}}
{{ include "trimtab.labels" . }}
app.kubernetes.io/component: controller
{{- end }}

{{- define "trimtab.tokenSecret" -}}
{{ .Values.kubernetes.controller.tokenSecret | default (printf "%s-token" .Release.Name) }}
{{- end }}

{{/* What every Dynamo process needs to find the others. */}}
{{- define "trimtab.discoveryRules" -}}
- apiGroups: [nvidia.com]
  resources: [dynamoworkermetadatas]
  verbs: [list, watch, create, patch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
{{- end }}
