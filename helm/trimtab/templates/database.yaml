{{/* Its defaults stand here, since `helm upgrade --reuse-values` takes none from a newer chart. */}}
{{- define "trimtab.databasePod" -}}
{{- $data := "/var/cache/database/data" }}
spec:
  automountServiceAccountToken: false
  securityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
  containers:
    - name: main
      image: {{ include "trimtab.image" (dict "root" . "image" ((.Values.kubernetes.database).image | default "postgres:17")) | quote }}
      # The files are made under another name first, so a folder that exists is never made anew. The password is set at
      # each start, since the claim outlives the release and its Secret.
      command:
        - sh
        - -ec
        - |
          if [ ! -e "$PGDATA" ]; then
            rm -rf "$PGDATA.new"
            initdb --pgdata="$PGDATA.new" --username=trimtab --auth=reject --encoding=UTF8 --locale=C --data-checksums
            echo "host all trimtab all scram-sha-256" > "$PGDATA.new/pg_hba.conf"
            mv "$PGDATA.new" "$PGDATA"
          fi
          chmod 700 "$PGDATA"
          echo "ALTER ROLE trimtab PASSWORD '$PASSWORD'" | postgres --single postgres > /dev/null
          exec postgres -c listen_addresses='*' -c unix_socket_directories= -c max_parallel_workers_per_gather=0
      env:
        - {name: PGDATA, value: {{ $data }}}
        - {name: PASSWORD, valueFrom: {secretKeyRef: {name: {{ include "trimtab.prefix" . }}-trimtab-db, key: password}}}
      ports: [{name: postgres, containerPort: 5432}]
      readinessProbe: {tcpSocket: {port: 5432}, periodSeconds: 2}
      # On SIGTERM it would wait for the controller to hang up.
      lifecycle: {preStop: {exec: {command: [pg_ctl, stop, --mode=fast]}}}
      resources:
        requests: {cpu: 250m, memory: 512Mi}
        limits: {memory: 1Gi}
      volumeMounts: [{name: data, mountPath: {{ dir $data }}}]
{{- end }}

{{- if and (include "trimtab.enabled" .) (not .Values.kubernetes.databaseSecret) }}
{{- $prefix := include "trimtab.prefix" . }}
{{- $database := .Values.kubernetes.database | default dict }}
{{- $selector := merge (dict "app.kubernetes.io/component" "database") (include "trimtab.selector" . | fromYaml) }}
{{- $labels := merge (deepCopy $selector) (include "trimtab.commonLabels" . | fromYaml) }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- /* A StatefulSet's name must leave room in a label for its revision. */}}
  name: {{ if gt (len $prefix) 43 }}{{ trunc 36 $prefix }}-{{ sha256sum $prefix | trunc 6 }}{{ else }}{{ $prefix }}{{ end }}-database
  labels: {{ toJson $labels }}
spec:
  serviceName: {{ $prefix }}-trimtab-db
  replicas: 1
  # Helm then does not wait for it, so the release serves even on a cluster that has no storage.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {{ toJson $selector }}
  template: {{- include "trimtab.pod" (dict "root" . "own" (include "trimtab.databasePod" . | fromYaml) "selector" $selector "part" (dict "pod" $database.pod)) | fromJson | toYaml | nindent 4 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $database.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ $database.size | default "20Gi" | quote }}}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $prefix }}-trimtab-db
  labels: {{ toJson $labels }}
spec:
  selector: {{ toJson $selector }}
  ports: [{name: postgres, port: 5432}]
{{- end }}
