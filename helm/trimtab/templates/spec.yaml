{{- $_ := required "The values need a model; pass your spec with -f" (.Values.models | default nil) }}
# The controller owns every workload through this object, so they all go when it does.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-spec
  labels: {{- include "trimtab.labels" . | nindent 4 }}
data:
  spec: {{ omit .Values "global" | toPrettyJson | quote }}
