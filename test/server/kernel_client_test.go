package server_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

// The tree has read-only files, which tar writes to after it has created them.
const makeTree = `cd "$1"; mkdir tree; cd tree
for d in 1 2 3 4; do
	mkdir "dir $d"
	for f in $(seq 25); do head -c $((d * f * 97)) /dev/urandom >"dir $d/$f"; done
done
head -c 3000000 /dev/urandom >big; ln big hard; ln -s "dir 1/1" soft; mkfifo fifo; touch $'\xff'
chmod 444 big "dir 2"/*; chmod 700 "dir 3"
find . -exec touch -h -d @1234567890 {} +
tar -cf ../tree.tar .`

const describeTree = `cd "$1"
find . -mindepth 1 \( -type d -printf '%p %m %T@\n' -o -printf '%p %y %m %n %s %l %T@\n' \) | LC_ALL=C sort | md5sum
find . -type f -print0 | LC_ALL=C sort -z | xargs -0 cat | md5sum`

func TestKernelClient(t *testing.T) {
	t.Parallel()
	guest, source := lab.StartGuest(t), lab.TempDir(t)
	host := func(script, dir string) string { return lab.Run(t, "bash", "-ec", script, "bash", dir) }
	host(makeTree, source)
	archive, want := guest.Upload(t, source+"/tree.tar"), host(describeTree, source+"/tree")

	for _, version := range []string{"4.1", "4.2"} {
		t.Run(version, func(t *testing.T) {
			b := lab.StartBuiltin(t, lab.BuiltinConfig{Flags: []string{"--lease", "30s"}})
			proxy := guest.Reach(t, b.Endpoint)
			dir := guest.MountNFS(t, proxy.Source("/"), "vers="+version)
			defer guest.Sh(t, `umount --lazy "$1"`, dir) // while the restarted server still answers
			ours := lab.NewNamespace(t).Mount(t, b.Source("/"), "").Process(t)

			theirFile := guest.Process(t).Open(t, dir+"/locked", os.O_RDWR|os.O_CREATE)
			ourFile := ours.Open(t, "locked", os.O_RDWR)
			lab.Check(t, theirFile.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 10))
			lab.Check(t, ourFile.Lock(unix.F_SETLK, unix.F_WRLCK, 10, 10))
			expectExclusion := func() {
				t.Helper()
				lab.ExpectError(t, "our lock on the kernel's range", ourFile.Lock(unix.F_SETLK, unix.F_RDLCK, 9, 1), unix.EAGAIN)
				lab.ExpectError(t, "the kernel's lock on our range", theirFile.Lock(unix.F_SETLK, unix.F_RDLCK, 10, 1), unix.EAGAIN)
			}
			expectExclusion()

			// The server dies with the reply to a write unsent, and loses all that was not committed.
			data, writes := lab.Data(1, 2<<20), 0
			lab.Check(t, theirFile.WriteAt(data, 0))
			proxy.BlackHoleAtReply(func(call lab.Call) bool {
				if call.Name == "WRITE" {
					writes++
				}
				return writes == 40
			})
			unpack := lab.Go(func() error {
				if out, err := guest.Try(`mkdir "$2"; tar -xpf "$1" --no-same-owner -C "$2"`, archive, dir+"/tree"); err != nil {
					return fmt.Errorf("%w: %s", err, out)
				}
				return nil
			})
			lab.Eventually(t, "tar is under way", proxy.IsBlackHole)
			b.Crash()
			proxy.Heal()
			lab.Check(t, unpack.Wait(t))
			lab.Check(t, theirFile.Sync())

			expectExclusion()
			lab.Check(t, theirFile.Close())
			lab.Check(t, ourFile.Lock(unix.F_SETLK, unix.F_WRLCK, 0, 0))
			ourFile.ExpectAt(t, data, 0)
			if got := guest.Sh(t, "echo 3 >/proc/sys/vm/drop_caches; "+describeTree, dir+"/tree"); got != want {
				t.Errorf("the kernel's client sees the tree as\n%s\nwant\n%s", got, want)
			}
			if got := host(describeTree, filepath.Join(b.Dir, "tree")); got != want {
				t.Errorf("on the server's disk the tree is\n%s\nwant\n%s", got, want)
			}

			if version == "4.2" {
				guest.Sh(t, `cd "$1"; cp tree/big copy; cmp tree/big copy; chmod 644 copy; fallocate -p -o 65536 -l 65536 copy
					cp --reflink=never copy sparse; cmp copy sparse; fallocate -l 4000000 copy`, dir)
				counts := proxy.TakeCounts()
				for _, op := range []string{"COPY", "DEALLOCATE", "ALLOCATE", "SEEK"} {
					if counts[op] == 0 {
						t.Errorf("the kernel sent no %s: %v", op, counts)
					}
				}
			}
			guest.Sh(t, `chmod -R u+w "$1"; rm -r "$1"`, dir+"/tree")
		})
	}
}
