package restart

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

var recalls = flag.Int("recalls", 14, "how many recalls race a fault")

// changesOfAFile each come to a file $1 that holds "old" and is user 1000's alone. They are followed by what that user must find.
var changesOfAFile = []struct {
	script, data string
	err          error
}{
	{`printf new >"$1"`, "new", nil},
	{`chown 2000 "$1"`, "", unix.EACCES},
	{`printf new >"$1.new"; mv "$1.new" "$1"`, "new", nil},
	{`chmod 200 "$1"`, "", unix.EACCES},
	{`mv "$1" "$1.moved"`, "", unix.ENOENT},
	{`rm "$1"`, "", unix.ENOENT},
}

var readWhole = lab.NewFunc(func(path string) (string, error) {
	data, err := os.ReadFile(path)
	return string(data), err
})

// recallRace is a mount that holds delegations, and what can befall it. Each fault returns what ends it.
type recallRace struct {
	holder *lab.Mount
	proxy  *lab.Proxy
	faults []func() (end func())
}

func newRecallRace(t *testing.T, server lab.Endpoint, export string) *recallRace {
	proxy := lab.StartProxy(t, server)
	holder := lab.NewNamespace(t).MountHeld(t, proxy.Source(export), "")
	brief := func(fault func()) func() func() { return func() func() { fault(); return func() {} } }
	return &recallRace{holder, proxy, []func() func(){
		brief(func() {}), brief(holder.KillAndResume), brief(proxy.DropConnections), brief(holder.KillAndResume),
		func() func() {
			holder.Plugin.Signal(unix.SIGSTOP)
			return func() { holder.Plugin.Signal(unix.SIGCONT) }
		},
		func() func() { proxy.BlackHole(); return proxy.Heal },
	}}
}

// run has the changers take turns. The holder reads throughout, and must miss no change that has returned.
func (r *recallRace) run(t *testing.T, rounds int, changers ...*lab.Mount) {
	changers[0].Sh(t, `for i in $(seq 0 "$1"); do printf old >$i; chown 1000 $i; chmod 600 $i; done`, fmt.Sprint(rounds))
	reader, racer := r.holder.As(1000, 1000).Process(t), r.holder.As(1000, 1000).Process(t)
	for round := range rounds {
		file, change := fmt.Sprint(round), changesOfAFile[(round+round/len(r.faults))%len(changesOfAFile)]
		lab.Eventually(t, file+" is read with no call", func() bool {
			r.proxy.TakeCounts()
			data, err := readWhole.Call(reader, file)
			return data == "old" && err == nil && r.proxy.TakeCounts().Total() == 0
		})
		changed := make(chan struct{})
		racing := lab.Go(func() error {
			for {
				select {
				case <-changed:
					return nil
				case <-time.After(5 * time.Millisecond):
					_, _ = readWhole.Call(racer, file)
				}
			}
		})
		changing := lab.Go(func() error {
			defer close(changed)
			time.Sleep(rand.N(20 * time.Millisecond))
			_, err := changers[rand.N(len(changers))].Try(change.script, file)
			return err
		})
		time.Sleep(rand.N(30 * time.Millisecond))
		end := r.faults[round%len(r.faults)]()
		lab.Check(t, changing.Wait(t))
		// A holder that is frozen or cut off finds this open waiting when it comes back.
		var data string
		reading := lab.Go(func() (err error) { data, err = readWhole.Call(reader, file); return err })
		reading.EndsWithin(20 * time.Millisecond)
		if end(); !reading.EndsWithin(lab.Patience) {
			calls := r.proxy.TakeCounts()
			r.holder.Plugin.Signal(unix.SIGQUIT) // its goroutines go to the log
			r.holder.Plugin.ExitsWithin(time.Second)
			t.Fatalf("round %d: after %s the holder's read is blocked. It has sent %v\n%s", round, change.script, calls, r.holder.Plugin.Log())
		}
		if err := reading.Wait(t); data != change.data || !errors.Is(err, change.err) {
			t.Fatalf("round %d: after %s the holder reads %q, %v", round, change.script, data, err)
		}
		lab.Check(t, racing.Wait(t))
	}
}

func TestRecallsRaceKillsAndRestarts(t *testing.T) {
	t.Parallel()
	b := lab.StartBuiltin(t, lab.BuiltinConfig{})
	r := newRecallRace(t, b.Endpoint, "/")
	// Each of the last two costs a revocation, so they come once in fourteen.
	quick := append(r.faults[:4:4], func() func() { b.Restart(); return func() {} }, r.faults[1])
	r.faults = append(append(quick, quick...), r.faults[4:]...)
	r.run(t, *recalls, lab.NewNamespace(t).Mount(t, b.Source("/"), ""))
}

func TestTheLastReleaseRecalls(t *testing.T) {
	t.Parallel()
	b := lab.StartBuiltin(t, lab.BuiltinConfig{})
	r := newRecallRace(t, b.Endpoint, "/")
	r.faults = r.faults[:1]
	r.run(t, 3*len(changesOfAFile)/2, lab.NewNamespace(t).Released(t).Mount(t, b.Source("/"), ""))
}

func TestRecallsRaceFaultsOnKnfsd(t *testing.T) {
	lab.NeedLong(t)
	k := lab.StartKnfsd(t)
	export := k.NewDirectory(t, lab.AllSquash)
	r := newRecallRace(t, k.Endpoint, export)
	r.faults = append(r.faults, func() func() { k.Stop(t); k.Start(t); return func() {} })
	r.run(t, *recalls, lab.NewNamespace(t).Mount(t, k.Source(export), "vers=4.2"), lab.NewNamespace(t).Mount(t, k.Source(export), "vers=3"))
}

func TestKnfsdRecallsUnderTLS(t *testing.T) {
	lab.NeedLong(t)
	k, options := lab.StartKnfsdWithTLS(t)
	source := k.Source(k.NewDirectory(t, lab.AllSquash))
	holder, other := lab.NewNamespace(t).MountHeld(t, source, options), lab.NewNamespace(t).Mount(t, source, options)
	for i, event := range []func(){func() {}, holder.KillAndResume} {
		event()
		file := fmt.Sprint(i)
		other.Sh(t, "echo old >"+file)
		lab.Eventually(t, "the file is delegated", func() bool {
			holder.Expect(t, "cat "+file, "old")
			return k.Sh(t, "grep -c DELEG /proc/locks || true") != "0"
		})
		other.Sh(t, "echo new >"+file)
		holder.Expect(t, "cat "+file, "new")
		// A revoked delegation would stay in the client's list until it is freed.
		if states := k.Sh(t, "cat /proc/fs/nfsd/clients/*/states"); strings.Contains(states, "deleg") {
			t.Fatalf("the delegation was not returned:\n%s", states)
		}
	}
}
