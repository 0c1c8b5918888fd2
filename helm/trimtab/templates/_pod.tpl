{{/*
One of the chart's pods, as JSON. Takes `root`, `own` (its template's own part), `selector` (labels that no patch may
change), `alone` (leave out what the patch can only mean for the controllers themselves) and `part` (the values with its
own patch, which are the controller's if absent).
*/}}
{{- define "trimtab.pod" -}}
{{- $rules := .root.Files.Get "merge-rules.yaml" | fromYaml }}
{{- $pod := include "trimtab.commonPod" .root | fromYaml }}
{{- include "trimtab.merge" (dict "base" $pod "patch" .own "rules" $rules) }}
{{- range list .root.Values.kubernetes.pod (.part | default .root.Values.kubernetes.controller).pod | compact }}
  {{- $patch := deepCopy (.patch | default dict) }}
  {{- if and $.alone $patch.spec }}
    {{- $_ := unset $patch.spec "topologySpreadConstraints" }}
    {{- $_ := unset ($patch.spec.affinity | default dict) "podAntiAffinity" }}
    {{- $main := list }}
    {{- range $patch.spec.containers }}
      {{- if eq (toString .name) "main" }}
        {{- $main = list (pick . "name" "image" "imagePullPolicy" "env" "envFrom" "resources" "securityContext" "volumeMounts") }}
      {{- end }}
    {{- end }}
    {{- $_ := set $patch.spec "containers" $main }}
  {{- end }}
  {{- include "trimtab.merge" (dict "base" $pod "patch" $patch "rules" $rules) }}
{{- end }}
{{- range concat $pod.spec.containers ($pod.spec.initContainers | default list) }}
  {{- $own := .securityContext | default dict }}
  {{- $usual := dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) }}
  {{- if or $own.privileged (eq (toString $own.runAsUser) "0") (without (($own.capabilities).add | default list) "NET_BIND_SERVICE") }}
    {{- $usual = dict "runAsNonRoot" false "runAsUser" 0 }}
  {{- end }}
  {{- range $key, $value := $own }}{{ $_ := set $usual $key $value }}{{ end }}
  {{- $_ := set . "securityContext" $usual }}
{{- end }}
{{- include "trimtab.merge" (dict "base" $pod "patch" (dict "metadata" (dict "labels" .selector)) "rules" $rules) }}
{{- toJson $pod }}
{{- end }}

{{- define "trimtab.commonPod" -}}
{{- $controller := .Values.kubernetes.controller }}
metadata:
  labels: {{ include "trimtab.commonLabels" . | fromYaml | toJson }}
spec:
  enableServiceLinks: false
  nodeSelector: {{ $controller.nodeSelector | default dict | toJson }}
  tolerations: {{ $controller.tolerations | default list | toJson }}
  {{- with .Values.kubernetes.imagePullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: main
      image: {{ include "trimtab.image" (dict "root" . "image" $controller.image) | quote }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext: {readOnlyRootFilesystem: true}
{{- end }}

{{/* Strategic merge of `patch` into `base`, as in the controller's `template.py`. */}}
{{- define "trimtab.merge" -}}
{{- range $key, $value := omit .patch "$patch" }}
  {{- $old := get $.base $key }}
  {{- if or (kindIs "invalid" $value) (and (kindIs "map" $value) (eq (get $value "$patch") "delete")) }}
    {{- $_ := unset $.base $key }}
  {{- else if kindIs "map" $value }}
    {{- $into := ternary $old (dict) (and (kindIs "map" $old) (ne (get $value "$patch") "replace")) }}
    {{- include "trimtab.merge" (dict "base" $into "patch" $value "rules" $.rules) }}
    {{- $_ := set $.base $key $into }}
  {{- else if and (hasKey $.rules.keys $key) (kindIs "slice" $value) }}
    {{- include "trimtab.mergeList" (dict "base" $.base "name" $key "patch" $value "rules" $.rules) }}
  {{- else }}
    {{- $_ := set $.base $key $value }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "trimtab.mergeList" -}}
{{- $key := get .rules.keys .name }}
{{- $replaceAll := dict "$patch" "replace" }}
{{- $list := ternary (list) (get .base .name | default list) (has $replaceAll .patch) }}
{{- range $entry := without .patch $replaceAll }}
  {{- if not (hasKey $entry $key) }}{{ fail (printf "pod.patch: each entry of %s needs the key %s" $.name $key) }}{{ end }}
  {{- $into := dict }}
  {{- range $list }}{{ if eq (toString (get . $key)) (toString (get $entry $key)) }}{{ $into = . }}{{ end }}{{ end }}
  {{- if eq (get $entry "$patch") "delete" }}
    {{- $list = without $list $into }}
  {{- else }}
    {{- if not $into }}{{ $list = append $list $into }}{{ end }}
    {{- if or (has $.name $.rules.oneSource) (eq (get $entry "$patch") "replace") }}
      {{- range keys $into }}{{ if or (not (hasKey $entry .)) (hasKey $entry "$patch") }}{{ $_ := unset $into . }}{{ end }}{{ end }}
    {{- end }}
    {{- include "trimtab.merge" (dict "base" $into "patch" $entry "rules" $.rules) }}
  {{- end }}
{{- end }}
{{- $_ := set .base .name $list }}
{{- end }}
