package nfs

import (
	"cmp"
	"log/slog"

	"fusenfs.io/csi/fusenfs/options"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/auth"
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
	// Cred is presented by calls whose context names no other.
	Cred auth.Cred
	// ClientName is unique to the node and the mount, and the same after a resume.
	// If it is empty, the client makes up a random one.
	ClientName string
	// State keeps what a successor needs. It is nil for a client that has none.
	State *state.Store
	// OnLockLost, if set, is called with no lock of the client held. It must not block.
	OnLockLost func(File)
	// Volume labels the metrics.
	Volume string
	Log    *slog.Logger
}

// RPC returns the transport's settings for a major version of NFS, at port= or else 2049.
func (c Config) RPC(version uint32) rpc.Config {
	o := c.Options
	config := rpc.Config{
		Host: c.Source.Current().Server, Port: cmp.Or(o.Port, Port), Program: Program, Version: version,
		Network: o.Network, Connections: o.Connections, ReservedPort: o.ReservedPort,
		Timeout: o.Timeout, Retransmits: o.Retransmits, Soft: o.Soft,
		Auth:     &auth.Plain{Flavor: auth.Sys, Cred: c.Cred},
		Rejected: ErrAccess, // programs see EACCES, as with the kernel's client
		Volume:   c.Volume, Log: c.Log,
	}
	if o.Security != "" && o.Security != options.PlainText {
		pem, mutual := o.Certificates, o.Security == options.MutualTLS
		// A server that has moved may show its old certificate or a new one, and ids cannot be edited.
		names := options.Moved.Names(cmp.Or(pem.ServerName, c.Source.Server))
		config.TLS = func() rpc.Certificates {
			return rpc.Certificates{CA: pem.CA, ServerNames: names, Mutual: mutual, Cert: pem.Cert, Key: pem.Key}
		}
	}
	return config
}

// Info holds the facts about a server that stay the same while it is mounted.
type Info struct {
	Version           options.Version
	MaxRead, MaxWrite int // the least of the server's limit, rsize or wsize, and 1 MiB
	MaxName           int
	MaxFileSize       uint64
	Xattrs            bool
}
