package faults_test

import (
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// Whichever call comes next must report a write that failed after it had returned.
var nextCalls = map[string]func(lab.File) error{
	"fsync": lab.File.Sync,
	"close": lab.File.Close,
	"write": func(f lab.File) error {
		for range 1024 { // more than any buffer holds
			if err := f.Write(make([]byte, 1<<20)); err != nil {
				return err
			}
		}
		return errors.New("a GiB was accepted")
	},
}

// expectDelayedError breaks the server under open files, and writes to each.
func expectDelayedError(t *testing.T, m *lab.Mount, breakServer func(), want ...error) {
	t.Helper()
	files := map[string]lab.File{}
	for name := range nextCalls {
		files[name] = newFile(t, m, name, nil)
	}
	breakServer()
	for name, next := range nextCalls {
		err := finishes(t, func() error {
			if err := files[name].Write(lab.Data(1, 200<<10)); err != nil {
				return err
			}
			return next(files[name])
		})
		lab.ExpectError(t, name, err, want...)
	}
}

func TestFullDisk(t *testing.T) {
	on(t, local, lab.GaneshaConfig{DiskSize: 24 << 20}, func(t *testing.T, s *server) {
		m, filler := s.mount(""), s.disk.Dir+"/filler"
		expectDelayedError(t, m, func() { lab.Run(t, "sh", "-c", `cat /dev/zero >"$0"; sync "$0"`, filler) }, unix.ENOSPC)

		lab.Run(t, "sh", "-ec", `rm "$0"; sync -f "${0%/*}"`, filler)
		newFile(t, m, "after", lab.Data(2, 1<<20))
		lab.ExpectData(t, "a file written once there is room", s.stored("after"), lab.Data(2, 1<<20))
	})
}

func TestFailedDisk(t *testing.T) {
	on(t, local, lab.GaneshaConfig{}, func(t *testing.T, s *server) {
		// Ganesha answers STALE if it has to open the file again.
		expectDelayedError(t, s.mount(""), s.disk.Fail, unix.EIO, unix.ESTALE)
	})
}

// makeFIFOsUntilRefused returns the name that was refused.
var makeFIFOsUntilRefused = lab.NewFunc(func(most int) (name string, err error) {
	for i := 0; i < most && err == nil; i++ {
		name = fmt.Sprint("dir/", i)
		err = unix.Mkfifo(name, 0o644)
	}
	return name, err
})

// A FIFO needs no block on the server's disk, but sooner or later its intent does.
func TestCreateIsRefusedIfItsOwnerCannotBeStored(t *testing.T) {
	on(t, local, lab.GaneshaConfig{DiskSize: 24 << 20}, func(t *testing.T, s *server) {
		m, filler := s.mount(""), s.disk.Dir+"/filler"
		m.Sh(t, "mkdir -m 777 dir") // a block holds more of these names than of intents
		// The first sync gives back the blocks that ext4 had only set aside.
		lab.Run(t, "sh", "-c", `for pass in 1 2 3; do dd if=/dev/zero bs=1K >>"$0"; sync -f "$0"; done`, filler)

		name, err := makeFIFOsUntilRefused.Call(m.As(1000, 1000).Process(t), 1000)
		if !errors.Is(err, unix.ENOSPC) {
			t.Fatalf("%s gave %v, want it refused", name, err)
		}
		for _, node := range []*lab.Mount{m, s.mountDirect()} {
			node.ExpectFailure(t, "stat "+name, "No such file")
			node.Expect(t, "find dir -type p ! -uid 1000", "")
		}

		lab.Run(t, "sh", "-ec", `rm "$0"; sync -f "${0%/*}"`, filler)
		m.As(2000, 2000).Sh(t, "mkfifo "+name)
		s.mountDirect().Expect(t, "stat -c %u "+name, "2000")
	})
}
