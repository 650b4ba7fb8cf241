package server

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"

	"fusenfs.io/csi/fusenfs/nfs/nfs4/wire"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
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

// startTLS takes the probe of RFC 9289 section 4.1 and the handshake. No other call is ever run in plain text.
func (s *Server) startTLS(ctx context.Context, socket net.Conn) (net.Conn, error) {
	record, err := rpc.ReadRecord(socket, maxGreeting) // unbuffered: the next byte is the handshake's
	if err != nil {
		return nil, err
	}
	defer record.Release()
	d := xdr.NewDecoder(record.Bytes)
	call := rpc.DecodeCall(d)
	if d.Err() != nil {
		return nil, d.Err()
	}
	var reply xdr.Encoder
	if call.Flavor != rpc.AuthTLS || call.Procedure != wire.ProcNull {
		rpc.EncodeAuthError(&reply, call.XID, rpc.AuthTooWeak)
		_ = rpc.WriteRecord(socket, reply.Bytes())
		return nil, errors.New("it speaks plain text; mount with xprtsec=tls or xprtsec=mtls")
	}
	rpc.EncodeStartTLS(&reply, call.XID)
	if err := rpc.WriteRecord(socket, reply.Bytes()); err != nil {
		return nil, err
	}
	stream := tls.Server(socket, s.tls)
	return stream, stream.HandshakeContext(ctx)
}
