package server

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"

	"fusenfs.io/csi/fusenfs/rpc"
)

// TLSFiles names PEM files. They are read for each handshake, so renewing them needs no restart.
type TLSFiles struct{ Cert, Key, ClientCA string }

// config returns nil for plain text.
func (f TLSFiles) config() (*tls.Config, error) {
	if f == (TLSFiles{}) {
		return nil, nil
	}
	if f.Cert == "" || f.Key == "" {
		return nil, errors.New("TLS needs both --tls-cert and --tls-key")
	}
	_, err := f.load(nil)
	return &tls.Config{MinVersion: tls.VersionTLS13, GetConfigForClient: f.load}, err
}

func (f TLSFiles) load(*tls.ClientHelloInfo) (*tls.Config, error) {
	pair, err := tls.LoadX509KeyPair(f.Cert, f.Key)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert %q with --tls-key %q: %w", f.Cert, f.Key, err)
	}
	config := &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		NextProtos:                  []string{rpc.ALPN},
		Certificates:                []tls.Certificate{pair},
		SessionTicketsDisabled:      true, // every connection shows a certificate to today's CA
		DynamicRecordSizingDisabled: true,
	}
	if f.ClientCA == "" {
		return config, nil
	}
	authorities, err := os.ReadFile(f.ClientCA)
	if err != nil {
		return nil, fmt.Errorf("--tls-client-ca: %w", err)
	}
	config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool()
	if !config.ClientCAs.AppendCertsFromPEM(authorities) {
		return nil, fmt.Errorf("--tls-client-ca %q holds no PEM certificate", f.ClientCA)
	}
	return config, nil
}
