package rpc

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// selfSigned returns a certificate that is its own CA, for both ends.
func selfSigned(t *testing.T) Certificates {
	public, private, err := ed25519.GenerateKey(nil)
	check(t, err)
	template := &x509.Certificate{DNSNames: []string{"server"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	check(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	check(t, err)
	cert := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	return Certificates{CA: cert, Cert: cert, Key: pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), ServerNames: []string{"server"}, Mutual: true}
}

func TestTLS(t *testing.T) {
	t.Parallel()
	good, foreign := selfSigned(t), selfSigned(t)
	pair, err := tls.X509KeyPair(good.Cert, good.Key)
	check(t, err)
	clients := x509.NewCertPool()
	clients.AppendCertsFromPEM(good.CA)
	setUp := func(change func(**tls.Config, *Certificates)) Config {
		server := &tls.Config{Certificates: []tls.Certificate{pair}, ClientCAs: clients, ClientAuth: tls.RequireAndVerifyClientCert, NextProtos: []string{ALPN}}
		client := good
		change(&server, &client)
		config := startServer(t, server, func(c testCall) {
			if _, secure := c.conn.(*tls.Conn); !secure {
				t.Error("a call came in plain text")
			}
			echo(c)
		}).config()
		config.TLS = func() Certificates { return client }
		return config
	}

	c := dial(t, setUp(func(**tls.Config, *Certificates) {}))
	check(t, roundTrip(t.Context(), c, 1, 1<<20-1))
	c.Disconnect()
	check(t, roundTrip(t.Context(), c, 2, 5))

	asLinux := dial(t, setUp(func(s **tls.Config, _ *Certificates) { (*s).NextProtos = nil }))
	check(t, roundTrip(t.Context(), asLinux, 1, 5))

	var current atomic.Pointer[Certificates]
	current.Store(&foreign)
	config := setUp(func(**tls.Config, *Certificates) {})
	config.TLS = func() Certificates { return *current.Load() }
	renewed, err := New(config)
	check(t, err)
	defer renewed.Close()
	eventually(t, "the handshake is refused", func() bool { return renewed.Outage() != nil })
	current.Store(&good)
	check(t, roundTrip(t.Context(), renewed, 3, 5))

	for want, change := range map[string]func(**tls.Config, *Certificates){
		"does not offer":          func(s **tls.Config, _ *Certificates) { *s = nil },
		"protocol version":        func(s **tls.Config, _ *Certificates) { (*s).MaxVersion = tls.VersionTLS12 },
		"no application protocol": func(s **tls.Config, _ *Certificates) { (*s).NextProtos = []string{"h2"} },
		"unknown authority":       func(_ **tls.Config, m *Certificates) { m.CA = foreign.CA },
		"not other":               func(_ **tls.Config, m *Certificates) { m.ServerNames = []string{"other"} },
		"certificate required":    func(_ **tls.Config, m *Certificates) { m.Mutual = false },
		"unknown certificate authority": func(_ **tls.Config, m *Certificates) {
			m.Cert, m.Key = foreign.Cert, foreign.Key
		},
	} {
		_, err := Dial(t.Context(), setUp(change))
		if failure, ok := errors.AsType[*DialError](err); !ok || failure.Step != StartTLS || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	_, err = New(setUp(func(_ **tls.Config, m *Certificates) { m.Key = foreign.Key }))
	expectError(t, err, ErrCertificates)
}

func TestCheckRefusesAnExpiredCertificate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		certificates := selfSigned(t)
		check(t, certificates.Check())
		time.Sleep(2 * time.Hour)
		expectError(t, certificates.Check(), ErrCertificates)
	})
}
