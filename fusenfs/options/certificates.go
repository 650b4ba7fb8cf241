package options

import (
	"errors"
	"fmt"
	"io"
	"os"
)

const maxPEMFile = 1 << 20

// LoadCertificates fills m.Certificates from a CSI Secret (keys ca.crt, tls.crt and tls.key),
// and what the Secret lacks from the files that the options name. The Secret may be nil.
func (m *Mount) LoadCertificates(secret map[string]string) error {
	if m.Security == PlainText {
		return nil
	}
	c := &m.Certificates
	var err error
	if c.CA, err = loadPEM(secret["ca.crt"], "tlsCA", c.CAFile); err != nil || m.Security == TLS {
		return err
	}
	if c.Cert, err = loadPEM(secret["tls.crt"], "tlsCert", c.CertFile); err != nil {
		return err
	}
	if c.Key, err = loadPEM(secret["tls.key"], "tlsKey", c.KeyFile); err != nil {
		return err
	}
	if len(c.Cert) == 0 || len(c.Key) == 0 {
		return errors.New("xprtsec=mtls needs a client certificate: give the options tlsCert and tlsKey, or a Secret with tls.crt and tls.key")
	}
	return nil
}

// NamesFiles reports whether the options would have LoadCertificates open a file.
func (c Certificates) NamesFiles() bool { return c.CAFile != "" || c.CertFile != "" || c.KeyFile != "" }

func loadPEM(fromSecret, option, path string) ([]byte, error) {
	if fromSecret != "" {
		return []byte(fromSecret), nil
	}
	if path == "" {
		return nil, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("mount option %s: %w", option, err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxPEMFile+1))
	if err != nil {
		return nil, fmt.Errorf("mount option %s: %w", option, err)
	}
	if len(data) == 0 || len(data) > maxPEMFile {
		return nil, fmt.Errorf("mount option %s: %q is empty or larger than 1 MiB; give a PEM file", option, path)
	}
	return data, nil
}
