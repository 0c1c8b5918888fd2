{{- $controller := .Values.kubernetes.controller }}
{{- $keys := (.Values.gateway | default dict).keysSecret }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-controller
  labels: {{- include "trimtab.controllerLabels" . | nindent 4 }}
spec:
  replicas: {{ $controller.replicas }}
  selector:
    matchLabels: {{- include "trimtab.controllerLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "trimtab.controllerLabels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-controller
      enableServiceLinks: false
      nodeSelector: {{ $controller.nodeSelector | default dict | toJson }}
      tolerations: {{ $controller.tolerations | default list | toJson }}
      {{- with .Values.kubernetes.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "trimtab.controllerLabels" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: {{ quote $controller.image }}
          command: [python, -P, -m, orchestrator.control.in_cluster, {{ quote .Release.Name }}]
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: DYN_DISCOVERY_BACKEND, value: kubernetes}
            - {name: DYN_LOG, value: warn}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: TRIMTAB_TOKEN, valueFrom: {secretKeyRef: {name: {{ include "trimtab.tokenSecret" . | quote }}, key: token}}}
            {{- if $controller.tlsSecret }}
            - {name: TRIMTAB_TLS, value: /run/trimtab/tls}
            {{- end }}
            {{- if $keys }}
            - {name: TRIMTAB_KEYS, value: /run/trimtab/keys}
            {{- end }}
          ports:
            - {name: xds, containerPort: 9001}
            - {name: control, containerPort: 9000}
            - {name: metrics, containerPort: 9090}
          readinessProbe: {httpGet: {path: /ready, port: 9090}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /live, port: 9090}, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            {{- if $controller.tlsSecret }}
            - {name: tls, mountPath: /run/trimtab/tls, readOnly: true}
            {{- end }}
            {{- if $keys }}
            - {name: keys, mountPath: /run/trimtab/keys, readOnly: true}
            {{- end }}
      volumes:
        {{- with $keys }}
        - {name: keys, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $controller.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-controller
  labels: {{- include "trimtab.controllerLabels" . | nindent 4 }}
spec:
  selector:
    {{- include "trimtab.controllerLabels" . | nindent 4 }}
    trimtab.dev/leader: "true"
  ports:
    - {name: control, port: 9000, appProtocol: grpc}
    - {name: xds, port: 9001, appProtocol: grpc}
