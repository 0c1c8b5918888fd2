{{/* The start of every name, as in the controller's `Release.own`. Helm allows release names that no Service may have. */}}
{{- define "trimtab.prefix" -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,51}$" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
r{{ .Release.Name | replace "." "-" | trunc 32 }}-{{ sha256sum .Release.Name | trunc 6 }}
{{- end }}
{{- end }}

{{- define "trimtab.enabled" -}}
{{ if ne (toString .Values.enabled) "false" }}yes{{ end }}
{{- end }}

{{- define "trimtab.selector" -}}
app.kubernetes.io/name: trimtab
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "trimtab.controllerSelector" -}}
{{ include "trimtab.selector" . }}
app.kubernetes.io/component: controller
{{- end }}

{{/* Without those by which the controller and the Services find pods. */}}
{{- define "trimtab.commonLabels" -}}
{{- range $name, $value := .Values.commonLabels }}
{{- if not (regexMatch "^(trimtab\\.dev/|app\\.kubernetes\\.io/(name|instance|component|managed-by)$)" $name) }}
{{ quote $name }}: {{ quote $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "trimtab.labels" -}}
{{ include "trimtab.selector" . }}
{{- include "trimtab.commonLabels" . }}
{{- end }}

{{- define "trimtab.controllerLabels" -}}
{{ include "trimtab.controllerSelector" . }}
{{- include "trimtab.commonLabels" . }}
{{- end }}

{{- define "trimtab.tokenSecret" -}}
{{ .Values.kubernetes.controller.tokenSecret | default (printf "%s-token" (include "trimtab.prefix" .)) }}
{{- end }}

{{/* Takes `root` and `image`. */}}
{{- define "trimtab.image" -}}
{{- $image := .image }}
{{- with (.root.Values.global).imageRegistry }}
{{- $image = printf "%s/%s" (trimSuffix "/" .) (regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $image "") }}
{{- end }}
{{- $image }}
{{- end }}

{{/* The text that the controller reads. A parent chart's other globals are none of its business. */}}
{{- define "trimtab.spec" -}}
{{- $spec := omit .Values "global" "enabled" }}
{{- with (.Values.global).imageRegistry }}
{{- $_ := set $spec "global" (dict "imageRegistry" .) }}
{{- end }}
{{- toPrettyJson $spec }}
{{- end }}

{{/* Whether the controller must ask the hub for a commit: for a source that is no folder, URL or `ID@COMMIT`. */}}
{{- define "trimtab.asksHub" -}}
{{- range .Values.models }}
{{- $sources := concat (list .source) (values (.adapters | default dict)) (values ((.vision).projectors | default dict)) }}
{{- if eq (toString (.engine).kind) "mock" }}{{ $sources = list (.simulated).tokenizer | compact }}{{ end }}
{{- range $sources }}{{ if not (regexMatch "^/|:/|@[0-9a-f]{40}$" (toString .)) }}yes{{ end }}{{ end }}
{{- end }}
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
