{{- if include "trimtab.enabled" . }}
{{- $_ := required "The values need a model; pass your spec with -f" (.Values.models | default nil) }}
# This and the controller's Deployment own every workload, which goes when both have gone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "trimtab.prefix" . }}-spec
  labels: {{- include "trimtab.labels" . | nindent 4 }}
data:
  spec: {{ include "trimtab.spec" . | quote }}
{{- end }}
