package nfs3

import (
	"context"
	"errors"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"syscall"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/rpc"
	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

const (
	portmapProgram = 100000
	portmapPort    = 111
)

var (
	procGetPort = procedure{3, "GETPORT", false} // of version 2
	procGetAddr = procedure{3, "GETADDR", false} // of version 3
)

// ErrNotRegistered means that the portmapper answered, and does not know the program.
var ErrNotRegistered = errors.New("the service is not registered for TCP")

// findPort asks the portmapper (RFC 1833), whose version 2 knows only IPv4.
func (c *client) findPort(ctx context.Context, host netip.Addr, program, version uint32) (int, error) {
	config := rpc.Config{Host: host.String(), Port: portmapPort, Program: portmapProgram, Rejected: nfs.ErrAccess, Log: c.config.Log}
	var (
		args xdr.Encoder
		call *rpc.Call
		port int
	)
	args.Words(program, version)
	if host.Is4() {
		args.Words(syscall.IPPROTO_TCP, 0)
		config.Version, call = 2, callOf(procGetPort, &args, func(d *xdr.Decoder) { port = decodePort(d) })
	} else {
		args.String("tcp6")
		args.String("") // address
		args.String("") // owner
		config.Version, call = 3, callOf(procGetAddr, &args, func(d *xdr.Decoder) { port = decodeUniversalPort(d) })
	}
	portmapper, err := rpc.Dial(ctx, config)
	if err != nil {
		return 0, err
	}
	defer portmapper.Close()
	if err := portmapper.Do(uninterruptible(ctx), call); errors.Is(err, context.DeadlineExceeded) {
		return 0, rpc.ErrSilent
	} else if err != nil {
		return 0, err
	}
	if port == 0 {
		return 0, ErrNotRegistered
	}
	return port, nil
}

func decodePort(d *xdr.Decoder) int {
	port := d.Uint32()
	if port > math.MaxUint16 {
		d.Failf("%d is not a port", port)
	}
	return int(port)
}

// decodeUniversalPort takes the port from "HOST.HIGH.LOW". The host is ignored, so
// that a server cannot send us elsewhere.
func decodeUniversalPort(d *xdr.Decoder) (port int) {
	address := d.String(128)
	if address == "" {
		return 0
	}
	parts := strings.Split(address, ".")
	for _, part := range parts[max(len(parts)-2, 0):] {
		octet, err := strconv.ParseUint(part, 10, 8)
		if err != nil || len(parts) < 3 {
			d.Failf("%q is not a universal address", address)
		}
		port = port<<8 | int(octet)
	}
	return port
}
