{{- $operator := .Values.operator }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "qnd.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "qnd.labels" . | nindent 4 }}
  annotations:
    # `qnd submit` asks for restarts in place only of images that were built with this operator.
    tfqnd.dev/restart-in-place: {{ include "qnd.imagesMatch" . | quote }}
spec:
  replicas: {{ $operator.replicas }}
  selector:
    matchLabels: {{- include "qnd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "qnd.labels" . | fromYaml) $operator.podLabels | toYaml | nindent 8 }}
      {{- with $operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "qnd.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      # No user or group is named, so that OpenShift can choose them.
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      {{- with .Values.images.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $key, $value := pick $operator "nodeSelector" "tolerations" "priorityClassName" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      affinity: {{ merge (deepCopy $operator.affinity) (include "qnd.apart" . | fromYaml) | toJson }}
      containers:
        - name: operator
          image: {{ include "qnd.image" (list . "operator") | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          args:
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
            - --trainer-image={{ include "qnd.image" (list . "trainer") }}
            - --trainer-gpu-image={{ include "qnd.image" (list . "trainerGpu") }}
            {{- range .Values.images.pullSecrets }}
            - --image-pull-secret={{ . }}
            {{- end }}
            - --image-pull-policy={{ .Values.images.pullPolicy }}
            - --gpu-resource={{ .Values.jobs.gpuResource }}
            - --default-cpu-request={{ .Values.jobs.defaultRequests.cpu }}
            - --default-memory-request={{ .Values.jobs.defaultRequests.memory }}
            - --fs-group={{ include "qnd.fsGroup" . }}
            - --lease={{ .Release.Namespace }}/{{ include "qnd.name" . }}
            - --qps={{ $operator.qps }}
            - --log-level={{ $operator.logLevel }}
            - --port={{ $operator.port }}
          ports:
            - name: http
              containerPort: {{ $operator.port }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{- toYaml $operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
