{{/*
The directory and node of the server's data as JSON, or {} if a storage class provides it.
What the cluster already has wins over any default, so that no upgrade or reinstall moves away from the data.
*/}}
{{- define "fusenfs.serverDisk" -}}
{{- $server := .Values.server }}
{{- if gt (list $server.existingClaim $server.hostPath $server.storageClassName | compact | len) 1 }}
  {{- fail "set only one of server.existingClaim, server.hostPath and server.storageClassName" }}
{{- end }}
{{- $path := $server.hostPath }}
{{- $node := $server.node }}
{{- $nodes := (lookup "v1" "Node" "" "").items }}
{{- $volume := lookup "v1" "PersistentVolume" "" (include "fusenfs.serverVolume" .) }}
{{- if or $server.existingClaim $server.storageClassName }}
{{- else if $volume }}
  {{- $path = $path | default $volume.spec.local.path }}
  {{- $node = $node | default (first (get (first (first $volume.spec.nodeAffinity.required.nodeSelectorTerms).matchExpressions) "values")) }}
{{- else if and (not $path) $nodes (not (lookup "v1" "PersistentVolumeClaim" .Release.Namespace "fusenfs-server")) }}
  {{- /* Not below /var/lib, which RootlessKit often replaces with a tmpfs. */}}
  {{- $path = include "fusenfs.defaultClass" . | empty | ternary "/var/fusenfs" "" }}
{{- end }}
{{- range $nodes }}
  {{- if not (or $node .spec.taints) }}
    {{- $node = get .metadata.labels "kubernetes.io/hostname" }}
  {{- end }}
{{- end }}
{{- if and $path (not $node) }}
  {{- fail (printf "set server.node to the node that is to keep the server's data in %s" $path) }}
{{- end }}
{{- $path | empty | ternary dict (dict "path" (clean $path) "node" $node) | toJson }}
{{- end }}

{{- define "fusenfs.serverVolume" -}}
fusenfs-server-{{ .Release.Namespace }}
{{- end }}

{{/*
The class of the server's claim, or nothing to leave it to the cluster. The default class is named,
since by the time the claim is made our own may have become the default.
*/}}
{{- define "fusenfs.serverClass" -}}
{{- $class := .Values.server.storageClassName }}
{{- with lookup "v1" "PersistentVolumeClaim" .Release.Namespace "fusenfs-server" }}
  {{- $class = $class | default .spec.storageClassName }}
{{- else }}
  {{- $class = $class | default (include "fusenfs.defaultClass" .) }}
{{- end }}
{{- if or (eq ($class | default "") .Values.storageClass.name) (and (not $class) .Values.storageClass.default) }}
  {{- fail "the server cannot keep its data in its own class: set server.storageClassName to another, or server.hostPath" }}
{{- end }}
{{- $class | default "" }}
{{- end }}

{{/* The cluster's default class, if it has one that is not ours. */}}
{{- define "fusenfs.defaultClass" -}}
{{- $name := "" }}
{{- range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items }}
  {{- if and (eq (dig "annotations" "storageclass.kubernetes.io/is-default-class" "" .metadata) "true") (ne .provisioner "csi.fusenfs.io") }}
    {{- $name = .metadata.name }}
  {{- end }}
{{- end }}
{{- $name }}
{{- end }}
