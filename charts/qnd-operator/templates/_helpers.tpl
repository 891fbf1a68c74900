{{/* Releases named qnd and qnd-operator both give qnd-operator. */}}
{{- define "qnd.name" -}}
{{ .Release.Name | trimSuffix "-operator" }}-operator
{{- end }}

{{- define "qnd.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "qnd.labels" -}}
{{ include "qnd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "qnd.apart" -}}
podAntiAffinity:
  preferredDuringSchedulingIgnoredDuringExecution:
    - weight: 100
      podAffinityTerm:
        topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels: {{- include "qnd.selector" . | nindent 12 }}
{{- end }}

{{/* Takes the root context and a key of .Values.images. */}}
{{- define "qnd.image" -}}
{{- $root := first . }}
{{- $images := $root.Values.images }}
{{- $image := get $images (last .) }}
{{- with $images.registry }}{{ . }}/{{ end }}{{ $image.name }}:{{ coalesce $image.tag $images.tag $root.Chart.AppVersion }}
{{- end }}

{{- define "qnd.imagesMatch" -}}
{{- $tag := include "qnd.image" (list . "operator") | splitList ":" | last }}
{{- $ours := printf "(^|/)qnd-trainer(-gpu)?:%s$" (regexQuoteMeta $tag) }}
{{- $cpu := include "qnd.image" (list . "trainer") }}
{{- $gpu := include "qnd.image" (list . "trainerGpu") }}
{{- and (regexMatch $ours $cpu) (regexMatch $ours $gpu) }}
{{- end }}

{{/* OpenShift gives each namespace its own range of groups, and refuses any other. */}}
{{- define "qnd.fsGroup" -}}
{{- $group := .Values.jobs.fsGroup }}
{{- if not (kindIs "string" $group) }}{{ int64 $group }}
{{- else if ne $group "auto" }}{{ $group }}
{{- else if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}1000
{{- end }}
{{- end }}

{{- define "qnd.operatorRules" -}}
- apiGroups: [tfqnd.dev]
  resources: [tfqndjobs]
  verbs: [get, list, watch, delete]
- apiGroups: [tfqnd.dev]
  resources: [tfqndjobs/status]
  verbs: [patch, update]
# Needed to set blockOwnerDeletion on what a job owns.
- apiGroups: [tfqnd.dev]
  resources: [tfqndjobs/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [pods/log, resourcequotas]
  verbs: [get]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh]
  resources: [podgroups]
  verbs: [get, create, patch, delete]
# Each job's secret. The operator can read none.
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
# No delete: a job's output outlives it.
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, create, patch]
- apiGroups: [""]
  resources: [events]
  verbs: [create, list]
{{- if not .Values.watchNamespaces }}
# To tell that a pod which has not started is on an unreachable node.
- apiGroups: [""]
  resources: [nodes]
  verbs: [get]
{{- end }}
{{- end }}
