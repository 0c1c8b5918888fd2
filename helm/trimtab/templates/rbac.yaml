{{- if include "trimtab.enabled" . }}
{{- $pods := dict "controller" (list .Values.kubernetes.controller.pod) "worker" (list (.Values.kubernetes.frontend).pod) }}
{{- range .Values.models }}
{{- range .pools }}{{ $_ := set $pods "worker" (append $pods.worker (. | default dict).pod) }}{{ end }}
{{- end }}
{{- range $account := list "controller" "worker" }}
{{- /* An account that a patch names needs the same rights as ours. */}}
{{- $subjects := list (printf "%s-%s" (include "trimtab.prefix" $) $account) }}
{{- range append (get $pods $account) $.Values.kubernetes.pod | compact }}{{ $subjects = append $subjects ((.patch).spec).serviceAccountName }}{{ end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "trimtab.prefix" $ }}-{{ $account }}
  labels: {{- include "trimtab.labels" $ | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "trimtab.prefix" $ }}-{{ $account }}
  labels: {{- include "trimtab.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "trimtab.prefix" $ }}-{{ $account }}}
subjects:
  {{- range $subjects | compact | uniq }}
  - {kind: ServiceAccount, name: {{ quote . }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "trimtab.prefix" $ }}-{{ $account }}
  labels: {{- include "trimtab.labels" $ | nindent 4 }}
rules:
  {{- include "trimtab.discoveryRules" $ | nindent 2 }}
  {{- if eq $account "controller" }}
  - {apiGroups: [apps], resources: [deployments], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch, delete]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames:
      {{- range list "certificates" "last-keys" "trimtab-db" "shared-cache" }}
      - {{ include "trimtab.prefix" $ }}-{{ . }}
      {{- end }}
    verbs: [get, patch]
  {{- range list ($.Values.gateway).keysSecret $.Values.kubernetes.databaseSecret | compact }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [get]}
  {{- end }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch]}
  {{- end }}
{{- if and (eq $account "controller") (ne (toString $.Values.kubernetes.watchNodes) "false") }}
{{- $name := printf "trimtab:%s:%s" $.Release.Namespace $.Release.Name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $name }}
  labels: {{- include "trimtab.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $name }}
  labels: {{- include "trimtab.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects:
  {{- range $subjects | compact | uniq }}
  - {kind: ServiceAccount, name: {{ quote . }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
