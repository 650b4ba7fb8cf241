package rpc

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"

	"fusenfs.io/csi/fusenfs/options"
)

// ErrCertificates is in the chain of an error about the client's own certificates.
var ErrCertificates = errors.New("unusable TLS certificates")

// clientTLS returns nil for plain text. Without a CA, the system's are trusted.
func clientTLS(config Config) (*tls.Config, error) {
	security, certificates := config.Options.Security, config.Options.Certificates
	if security == "" || security == options.PlainText {
		return nil, nil
	}
	result := &tls.Config{
		MinVersion: tls.VersionTLS13,
		NextProtos: []string{ALPN},
		ServerName: cmp.Or(certificates.ServerName, config.Host),
		// Small first records help a browser, and only cost system calls here.
		DynamicRecordSizingDisabled: true,
	}
	if len(certificates.CA) > 0 {
		result.RootCAs = x509.NewCertPool()
		if !result.RootCAs.AppendCertsFromPEM(certificates.CA) {
			return nil, fmt.Errorf("%w: the CA holds no PEM certificate", ErrCertificates)
		}
	}
	if security == options.MutualTLS {
		pair, err := tls.X509KeyPair(certificates.Cert, certificates.Key)
		if err != nil {
			return nil, fmt.Errorf("%w: xprtsec=mtls needs a client certificate and its key: %w", ErrCertificates, err)
		}
		// Offered whichever CAs the server lists, so that its refusal names the true cause.
		result.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	return result, nil
}

// startTLS upgrades a connection as in RFC 9289 section 4.1, or fails.
func (c *Client) startTLS(cn *conn) error {
	verifier, answered, err := c.greet(cn, AuthTLS)
	var mismatch VersionMismatch
	switch {
	case err != nil && (!answered || errors.As(err, &mismatch)):
		return err
	case verifier != startTLS:
		return ErrNoTLS
	}
	stream := tls.Client(cn.socket, c.tls)
	if err := stream.Handshake(); err != nil { // the caller closes the socket when its context ends
		return err
	}
	if stream.ConnectionState().NegotiatedProtocol != ALPN {
		return fmt.Errorf("the server did not agree to the application protocol %q", ALPN)
	}
	cn.stream = stream
	return nil
}
