{{/*
The driver checks its flags too, but a node plugin that refuses to start leaves its volumes
hanging. So whatever it would refuse has to fail here, before anything is applied.
*/}}
{{- define "fusenfs.movedServerArgs" -}}
{{- $next := dict }}
{{- range .Values.movedServers }}
  {{- $from := include "fusenfs.serverKey" .from }}
  {{- $to := include "fusenfs.serverKey" .to }}
  {{- if ne (get $next $from | default $to) $to }}
    {{- fail (printf "movedServers sends %s to both %s and %s: keep one" .from (get $next $from) .to) }}
  {{- end }}
  {{- $at := $to }}
  {{- range until (add1 (len $next) | int) }}
    {{- if eq $at $from }}
      {{- fail (printf "movedServers leads in a circle through %s: remove the entry that starts at the server's present name or address" $from) }}
    {{- end }}
    {{- $at = get $next $at }}
  {{- end }}
  {{- $_ := set $next $from $to }}
- {{ printf "--moved-server=%s=%s" (trim .from) (trim .to) | quote }}
{{- end }}
{{- end }}

{{/* Takes a server's name or address, and returns a text that is the same for all its spellings. */}}
{{- define "fusenfs.serverKey" -}}
{{- $server := trim . | lower }}
{{- if regexMatch `^[a-z0-9_][a-z0-9_.-]{0,253}$` $server }}
  {{- trimSuffix "." $server }}
{{- else }}
  {{- $halves := regexReplaceAll `^\[(.*)\]$` $server "${1}" | splitList "::" }}
  {{- $groups := list }}
  {{- $given := join ":" (compact $halves) | splitList ":" }}
  {{- range $index, $half := $halves }}
    {{- if $index }}{{ range until (sub 8 (len $given) | max 0 | int) }}{{ $groups = append $groups "0" }}{{ end }}{{ end }}
    {{- if $half }}{{ $groups = concat $groups (splitList ":" $half) }}{{ end }}
  {{- end }}
  {{- $full := join ":" $groups }}
  {{- if or (not (regexMatch `^[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}$` $full)) (gt (len $halves) 2) (and (eq (len $halves) 2) (gt (len $given) 7)) }}
    {{- fail (printf "movedServers has %q: give only a host name or an IP address, with no port or path" .) }}
  {{- end }}
  {{- regexReplaceAll `\b0+([0-9a-f])` $full "${1}" }}
{{- end }}
{{- end }}
