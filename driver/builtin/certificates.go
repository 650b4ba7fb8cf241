package builtin

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	serverSecret = "fusenfs-server-tls"
	clientSecret = "fusenfs-client-tls"
)

// EnsureCertificates keeps the server's and the clients' Secrets as they are, if both exist.
// Otherwise it makes both anew, since the key of their CA is never stored.
func (c Cluster) EnsureCertificates(ctx context.Context) error {
	var present, missing []string
	for _, name := range []string{serverSecret, clientSecret} {
		if found, err := c.get(ctx, secrets, name, &corev1.Secret{}); err != nil {
			return err
		} else if !found {
			missing = append(missing, name)
		} else if err := c.keep(ctx, secrets, name); err != nil {
			return err
		} else {
			present = append(present, name)
		}
	}
	if len(missing) == 0 {
		return nil
	}
	data, err := newCertificates("fusenfs-server." + c.Namespace + ".svc")
	if err != nil {
		return fmt.Errorf("make the certificates: %w", err)
	}
	// A missing Secret is written last. A run that is cut short then leaves one missing, and the
	// next run starts over, where it would otherwise keep two Secrets from different CAs.
	for _, name := range present {
		if err := c.patch(ctx, secrets, name, fields{"data": data[name]}); err != nil {
			return err
		}
	}
	for _, name := range missing {
		if err := c.create(ctx, secrets, &corev1.Secret{ObjectMeta: keptMetadata(name), Type: corev1.SecretTypeTLS, Data: data[name]}); err != nil {
			return err
		}
	}
	return nil
}

// newCertificates returns each Secret's data, by its name.
func newCertificates(serverName string) (map[string]map[string][]byte, error) {
	ca, err := issue(&x509.Certificate{Subject: pkix.Name{CommonName: "fusenfs"}, IsCA: true, KeyUsage: x509.KeyUsageCertSign}, nil)
	if err != nil {
		return nil, err
	}
	data := map[string]map[string][]byte{}
	for name, template := range map[string]*x509.Certificate{
		serverSecret: {Subject: pkix.Name{CommonName: "fusenfs server"}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}, DNSNames: []string{serverName}},
		clientSecret: {Subject: pkix.Name{CommonName: "fusenfs client"}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}},
	} {
		template.KeyUsage = x509.KeyUsageDigitalSignature
		leaf, err := issue(template, ca)
		if err != nil {
			return nil, err
		}
		data[name] = map[string][]byte{"ca.crt": ca.certificatePEM, corev1.TLSCertKey: leaf.certificatePEM, corev1.TLSPrivateKeyKey: leaf.keyPEM}
	}
	return data, nil
}

type keyPair struct {
	certificate            *x509.Certificate
	key                    *ecdsa.PrivateKey
	certificatePEM, keyPEM []byte
}

// issue makes a key and its certificate, which is self-signed if there is no issuer.
func issue(template *x509.Certificate, issuer *keyPair) (*keyPair, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	if issuer == nil {
		issuer = &keyPair{certificate: template, key: key}
	}
	// Nothing renews these, so they must not expire. A day's margin allows for a node whose clock is behind.
	template.NotBefore, template.NotAfter, template.BasicConstraintsValid = time.Now().AddDate(0, 0, -1), time.Now().AddDate(100, 0, 0), true
	certificateDER, err := x509.CreateCertificate(rand.Reader, template, issuer.certificate, key.Public(), issuer.key)
	if err != nil {
		return nil, err
	}
	certificate, parseErr := x509.ParseCertificate(certificateDER)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	return &keyPair{
		certificate: certificate, key: key,
		certificatePEM: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificateDER}),
		keyPEM:         pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}),
	}, errors.Join(parseErr, err)
}
