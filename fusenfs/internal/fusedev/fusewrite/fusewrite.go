// Package fusewrite writes a notification to /dev/fuse, for the plugin or for a process that waits in its stead.
package fusewrite

import (
	"encoding/binary"
	"sync"

	"golang.org/x/sys/unix"
)

var unreadableByte = sync.OnceValues(func() ([]byte, error) {
	return unix.Mmap(-1, 0, 1, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
})

// Message writes one message. If it is one byte shorter than its header says, that byte is
// sent as unreadable memory: the kernel acts on all that comes before, and then gives EFAULT.
func Message(device int, message []byte) error {
	parts := [][]byte{message}
	if len(message) >= 4 && int(binary.NativeEndian.Uint32(message)) == len(message)+1 {
		last, err := unreadableByte()
		if err != nil {
			return err
		}
		parts = append(parts, last)
	}
	_, err := unix.Writev(device, parts)
	return err
}
