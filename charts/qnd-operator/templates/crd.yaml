{{- /* A template, because Helm never upgrades what is in crds/. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/crd.yaml" | required "files/crd.yaml is missing: run python -m qnd_api.crd" }}
{{- end }}
