package lab

import (
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// Every server and proxy has an address of its own, so all of them use the same ports
// and a mount needs no port option.
const (
	PortmapPort = 111
	NFSPort     = 2049
	MountPort   = 20048
	LockPort    = 20049
)

var serverPorts = []int{PortmapPort, NFSPort, MountPort, LockPort}

// The exports of Ganesha and knfsd. Each has mode 1777, and the same path on v3 and v4.
const (
	NoSquash   = "/none"
	RootSquash = "/root"
	AllSquash  = "/all"
	Secure     = "/priv" // no squashing, and only from a port below 1024
)

// Endpoint is where a server answers.
type Endpoint struct{ Host string }

// Source returns SERVER:/PATH.
func (e Endpoint) Source(path string) string {
	if strings.Contains(e.Host, ":") {
		return "[" + e.Host + "]:" + path
	}
	return e.Host + ":" + path
}

// Address returns HOST:PORT.
func (e Endpoint) Address(port int) string { return net.JoinHostPort(e.Host, fmt.Sprint(port)) }

var addressesUsed atomic.Uint32

// NewLoopback returns a loopback address that nothing else in the sandbox uses. Outside the
// sandbox, the machine's own NFS server or portmapper could answer there.
func NewLoopback(t testing.TB) Endpoint {
	t.Helper()
	needSandbox(t)
	return newLoopback()
}

func newLoopback() Endpoint {
	n := addressesUsed.Add(1)
	return Endpoint{fmt.Sprintf("127.1.%d.%d", n/250, n%250+1)}
}

func listening(network, address string) bool {
	conn, err := net.DialTimeout(network, address, time.Second)
	if err == nil {
		conn.Close()
	}
	return err == nil
}
