package fusenfs

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// clientName tells the server which client this is. A new mount with the name of a dead one
// frees that one's locks at once, but two live ones would take each other's. So the name has
// the boot id in it as well as the node's id, which every clone of a machine's disk shares.
func (h *Host) clientName(point string) string {
	return clientNamePrefix(h.config.NodeName) + h.pointID(point)
}

// pointID tells a mount point from those of every other node, boot and container.
func (h *Host) pointID(point string) string {
	// Containers on one machine can have the same name and paths, and no state directory.
	return digest(h.node.id, h.node.boot, h.node.device, h.config.NodeName, h.config.Container, point)
}

func clientNamePrefix(node string) string { return fmt.Sprintf("fusenfs-%.40s-", node) }

// ClientNamesOf matches the names of a node's mounts, and not those of the node "NAME-2".
// The built-in server knows them by it.
func ClientNamesOf(node string) *regexp.Regexp {
	return regexp.MustCompile("^" + regexp.QuoteMeta(strings.ToValidUTF8(clientNamePrefix(node), "")) + `[0-9a-f]{24}(-\d+)?$`)
}

// reserveName keeps other processes from using a client name, until Close or the end of this one.
func reserveName(name string) (reservation io.Closer, err error) {
	address := fmt.Sprintf("@fusenfs-%x", sha256.Sum256([]byte(name)))
	// A process that has just died may not have closed all its descriptors yet.
	for range 10 {
		if reservation, err = net.ListenPacket("unixgram", address); !errors.Is(err, unix.EADDRINUSE) {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	return reservation, err
}

// chooseName numbers the mount's name if an earlier mount on the same directory still has
// it. That one is served until its last file is closed, and then saves its data.
func (m *Mount) chooseName() (err error) {
	plain := m.host.clientName(m.point)
	m.saved.ClientName = plain
	for number := 2; ; number++ {
		if m.reservation, err = reserveName(m.saved.ClientName); !errors.Is(err, unix.EADDRINUSE) {
			break
		}
		m.saved.ClientName = fmt.Sprintf("%s-%d", plain, number)
	}
	if err != nil {
		return fmt.Errorf("reserve the NFS client's name as an abstract Unix socket: %w", err)
	}
	return nil
}
