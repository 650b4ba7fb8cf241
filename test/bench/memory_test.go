//go:build bench

package bench

import (
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// warmMemory touches and frees as much memory as a stream's page caches will take. A virtual machine
// gives free pages back to its host within seconds, and getting one again costs more than writing it
// over NFS. Without this, a client's figure depends on which one ran just before it.
func (j dataJob) warmMemory(t *testing.T) {
	t.Helper()
	if j.Kind == "random" {
		return
	}
	memory, err := unix.Mmap(-1, 0, 4*bigMiB*mib, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	lab.Check(t, err)
	lab.Check(t, unix.Madvise(memory, unix.MADV_HUGEPAGE))
	lab.Check(t, unix.Madvise(memory, unix.MADV_POPULATE_WRITE))
	lab.Check(t, unix.Munmap(memory))
}
