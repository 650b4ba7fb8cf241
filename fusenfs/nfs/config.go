package nfs

import (
	"cmp"
	"context"
	"log/slog"
	"net"

	"fusenfs.io/csi/fusenfs/metrics"
	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/auth"
	"fusenfs.io/csi/fusenfs/rpc/krb5"
	"fusenfs.io/csi/fusenfs/state"
)

// The number and well-known port of the NFS program.
const (
	Program = 100003
	Port    = 2049
)

// Config is what a client of any version needs.
type Config struct {
	Source  options.Source
	Options options.Mount
	// TLS, if set, is asked before every connection, in place of the certificates in Options.
	TLS func() rpc.Certificates
	// Connect, if set, takes the place of TCP for an NFSv4 client, as in a simulation.
	Connect func(context.Context) (net.Conn, error)
	// Login, if set, supplies Kerberos tickets, in place of the credentials in Options.
	Login *krb5.Login
	// Cred is presented by AUTH_SYS calls whose context names no other.
	Cred auth.Cred
	// ClientName is unique to the node and the mount, and the same after a resume.
	// If it is empty, the client makes up a random one.
	ClientName string
	// LockList, if set, is a directory on the node's disk for this ClientName and Source alone.
	// An NFSv3 client lists its locked files there, under Boot, the id of the node's present boot.
	LockList, Boot string
	// MountPoint goes into that list. It is the same for all mounts on one directory, whatever their names.
	MountPoint string
	// State keeps what a successor needs. It is nil for a client that has none.
	State *state.Store
	// OnLockLost, if set, is called with no lock of the client held. It must not block.
	OnLockLost func(File)
	// Callbacks lets an NFSv4 server call the client back, which delegations and OnLockFree need.
	Callbacks bool
	// OnLockFree, if set, hears that a lock which was refused under WithLockNotice may be free. It must not block.
	OnLockFree func(File)
	// Meter, if set, counts the client's calls.
	Meter *metrics.Meter
	Log   *slog.Logger
}

// RPC returns the transport's settings for a major version of NFS, at port= or else 2049.
func (c Config) RPC(version uint32) rpc.Config {
	o := c.Options
	config := rpc.Config{
		Host: c.Source.Current().Server, Port: cmp.Or(o.Port, Port), Program: Program, Version: version,
		Network: o.Network, Connections: o.Connections, ReservedPort: o.ReservedPort,
		Timeout: o.Timeout, Retransmits: o.Retransmits, Soft: o.Soft,
		Auth:     c.auth(),
		Rejected: ErrAccess, // programs see EACCES, as with the kernel's client
		Meter:    c.Meter, Log: c.Log,
	}
	if o.Security != "" && o.Security != options.PlainText {
		if config.TLS = c.TLS; c.TLS == nil {
			config.TLS = func() rpc.Certificates { return CertificatesOf(c.Source, o) }
		}
	}
	return config
}

// CertificatesOf returns the certificates in a mount's options, as the transport takes them.
func CertificatesOf(source options.Source, o options.Mount) rpc.Certificates {
	pem := o.Certificates
	// A server that has moved may show its old certificate or a new one, and ids cannot be edited.
	names := options.Moved.Names(cmp.Or(pem.ServerName, source.Server))
	return rpc.Certificates{CA: pem.CA, ServerNames: names, Mutual: o.Security == options.MutualTLS, Cert: pem.Cert, Key: pem.Key}
}

// Info holds the facts about a server that stay the same while it is mounted.
type Info struct {
	Version           options.Version
	MaxRead, MaxWrite int // the least of the server's limit, rsize or wsize, and 1 MiB
	MaxName           int
	MaxFileSize       uint64
	Xattrs            bool
	MaxOperations     int // in an NFSv4 COMPOUND
	// FewOperations says that an NFSv4 call may have no room for its Piggyback.
	FewOperations bool
	// NamedOwners says that Root met an owner that came as a name. A resumed client does not know yet.
	NamedOwners bool
	// NoALPN says that the last TLS handshake selected no application protocol.
	NoALPN bool
}

// StepsApart says that the steps of a Piggyback may be calls of their own, with those that are IfFree left out.
func (i Info) StepsApart() bool { return i.Version == options.V3 || i.FewOperations }
