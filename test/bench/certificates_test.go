//go:build bench

package bench

import (
	"fmt"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// startSecureBuiltin starts the built-in server with mutual TLS, and returns the options that mount it.
func startSecureBuiltin(t *testing.T) (*lab.Builtin, string) {
	t.Helper()
	dir := lab.TempDir(t)
	cert, key := dir+"/tls.crt", dir+"/tls.key"
	lab.Run(t, "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "1",
		"-subj", "/CN=bench", "-addext", "subjectAltName=DNS:bench", "-out", cert, "-keyout", key)
	lab.Run(t, "chmod", "644", key)
	server := lab.StartBuiltin(t, lab.BuiltinConfig{Flags: []string{"--tls-cert", cert, "--tls-key", key, "--tls-client-ca", cert}})
	return server, fmt.Sprintf("xprtsec=mtls,tlsServerName=bench,tlsCA=%[1]s,tlsCert=%[1]s,tlsKey=%[2]s", cert, key)
}
