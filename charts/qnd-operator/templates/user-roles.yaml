{{- /*
Each role is enough for the qnd command when bound alone. Apart from jobs, it holds nothing
that the built-in role of that name lacks, so aggregation widens nobody's access.
*/}}
{{- define "qnd.viewRules" -}}
- apiGroups: [tfqnd.dev]
  resources: [tfqndjobs, tfqndjobs/status, tfqndjobs/scale]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [pods, pods/log, events, services, configmaps, persistentvolumeclaims]
  verbs: [get, list, watch]
{{- end }}
{{- if .Values.userRoles.install }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "qnd.name" . }}-view
  labels:
    {{- include "qnd.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules: {{- include "qnd.viewRules" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "qnd.name" . }}-edit
  labels:
    {{- include "qnd.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  {{- include "qnd.viewRules" . | nindent 2 }}
  - apiGroups: [tfqnd.dev]
    resources: [tfqndjobs]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [tfqnd.dev]
    resources: [tfqndjobs/scale]
    verbs: [update, patch]
  # Shipped code, data claims, and the helper pods that copy to and from claims.
  - apiGroups: [""]
    resources: [configmaps, persistentvolumeclaims, pods]
    verbs: [create, update, patch, delete]
  # A WebSocket client opens these with get, a SPDY client with create.
  - apiGroups: [""]
    resources: [pods/exec, pods/portforward]
    verbs: [get, create]
{{- end }}
