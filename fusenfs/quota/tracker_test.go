package quota

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"fusenfs.io/csi/fusenfs/nfs"
	"fusenfs.io/csi/fusenfs/ownership/owners"
	"fusenfs.io/csi/test/lab"
	"fusenfs.io/csi/test/lab/labclient"
)

func TestMain(m *testing.M) { lab.Main(m) }

var (
	quick = pace{
		busy: 20 * time.Millisecond, idle: 50 * time.Millisecond, unsized: 50 * time.Millisecond,
		settle: 200 * time.Millisecond, walk: time.Hour, farewell: lab.Patience,
	}
	share = nfs.FSStat{TotalBytes: 1 << 40, FreeBytes: 1 << 39, AvailBytes: 1 << 38, TotalFiles: 5000, FreeFiles: 1000, AvailFiles: 900}
)

func start(t *testing.T, c *labclient.Client, config Config, pace pace) *Tracker {
	t.Helper()
	config.Client, config.Root = c.Client, c.Root
	tracker := track(config, pace)
	t.Cleanup(tracker.Close)
	lab.Check(t, tracker.Load(t.Context()))
	return tracker
}

func usage(tracker *Tracker) amount {
	s := tracker.Stat(share)
	return amount{int64(s.TotalBytes - s.FreeBytes), int64(s.TotalFiles - s.FreeFiles)}
}

func awaitUsage(t *testing.T, tracker *Tracker, want amount) {
	t.Helper()
	defer func() { t.Logf("usage is %+v; wanted %+v", usage(tracker), want) }()
	lab.Eventually(t, "the usage is right", func() bool { return usage(tracker) == want })
}

// Every later release must still read these.
func TestVersion1Files(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	c := labclient.Dial(t, g.Source(lab.AllSquash), "")
	c.Mkdir(".fusenfs")
	const size = `{"version":1,"bytes":10000,"enforce":true}` + "\n"
	for name, text := range map[string]string{
		"size": size,
		"usage": `{"version":1,"used":{"bytes":5000,"inodes":50},"time":"2026-01-02T03:04:05Z","seconds":0.5,
			"counters":{"usage.mount-A":{"added":{"bytes":100,"inodes":1},"removed":{"bytes":0,"inodes":0}}}}`,
		"usage.mount-A": `{"version":1,"added":{"bytes":400,"inodes":4},"removed":{"bytes":20,"inodes":1}}   ` + "\n",
		"usage.mount-B": `{"version":1,"added":{"bytes":7,"inodes":0},"removed":{"bytes":0,"inodes":0}}`,
		"usage.mount-C": ``,
	} {
		c.Put(".fusenfs/"+name, []byte(text))
	}
	want := nfs.FSStat{TotalBytes: 10000, FreeBytes: 4713, AvailBytes: 4713, TotalFiles: 1052, FreeFiles: 1000, AvailFiles: 900}
	if got := start(t, c, Config{ReadOnly: true}, normalPace).Stat(share); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	lab.Check(t, Write(t.Context(), c, c.Top.Handle, Size{10000, true}))
	if written, err := os.ReadFile(g.Path(lab.AllSquash, ".fusenfs/size")); err != nil || string(written) != size {
		t.Errorf("wrote %s, %v", written, err)
	}
	c.Put(".fusenfs/size", []byte(`{"version":2`))
	if _, err := Read(t.Context(), c, c.Top.Handle); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("a later version gave %v", err)
	}
}

func TestNodesShareAnEnforcedSize(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	c := labclient.Dial(t, g.Source(lab.AllSquash), "")
	lab.Check(t, Write(t.Context(), c, c.Top.Handle, Size{1000, true}))
	slowToRecount := quick
	slowToRecount.walkIfFull = time.Hour
	a := start(t, c, Config{}, slowToRecount)
	b := start(t, labclient.Dial(t, g.Source(lab.AllSquash), "vers=3"), Config{}, slowToRecount)
	awaitUsage(t, a, amount{0, 1})

	lab.Check(t, a.Grow(800, 1))
	c.Put("file", make([]byte, 800))
	awaitUsage(t, b, amount{800, 2})
	if err := b.Grow(201, 0); !errors.Is(err, nfs.ErrNoSpc) {
		t.Errorf("past the size, Grow gave %v", err)
	}
	lab.Check(t, Write(t.Context(), c, c.Top.Handle, Size{2000, true}))
	lab.Eventually(t, "the expansion arrives", func() bool { return b.Stat(share).TotalBytes == 2000 })
	lab.Check(t, b.Grow(1200, 0))
	c.Put("file", make([]byte, 2000))
	awaitUsage(t, a, amount{2000, 2})

	c.Delete("file")
	lab.Check(t, b.Grow(-2000, -1))
	b.Close()
	awaitUsage(t, a, amount{0, 1})
}

func TestOvershootIsWhatNodesWriteBetweenExchanges(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	c := labclient.Dial(t, g.Source(lab.AllSquash), "")
	lab.Check(t, Write(t.Context(), c, c.Top.Handle, Size{1000, true}))
	c.Put(".fusenfs/usage.walk", nil)
	byHand := quick
	byHand.busy = time.Hour
	nodes := []*Tracker{start(t, c, Config{}, byHand), start(t, c, Config{}, byHand), start(t, c, Config{}, byHand)}
	refresh := func() {
		for _, node := range slices.Concat(nodes, nodes) {
			lab.Check(t, node.refresh(t.Context()))
		}
	}
	fill := func() (taken int) {
		for _, node := range nodes {
			for taken < 10_000 && node.Grow(1, 0) == nil {
				taken++
			}
		}
		return taken
	}
	lab.Check(t, nodes[0].Grow(700, 0))
	refresh()
	if taken := fill(); taken != 3*300 {
		t.Errorf("three nodes that knew nothing of each other took %d bytes of a room of 300", taken)
	}
	lab.Check(t, nodes[1].Grow(-600, 0))
	refresh()
	if taken := fill(); taken != 0 {
		t.Errorf("they took %d more bytes of a full volume", taken)
	}
}

func TestWalkCountsWhatOthersWroteAndCorrectsARefusal(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	lab.Run(t, "sh", "-ec", `cd "$0"; mkdir d; head -c 300 /dev/zero > d/f; ln d/f g; ln -s g l; chown -R 1001 d; chmod 700 d`, g.Path(lab.RootSquash))
	c := labclient.Dial(t, g.Source(lab.RootSquash), "ownership=native")
	c.Put("big", make([]byte, 600))
	lab.Check(t, Write(t.Context(), c, c.Top.Handle, Size{1000, true}))
	tracker := start(t, c, Config{}, quick)
	awaitUsage(t, tracker, amount{900, 5})

	c.Delete("big")
	lab.Eventually(t, "the room is found", func() bool { return tracker.Grow(500, 0) == nil })
}

func TestSizeIsOnlyReportedByDefault(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	c := labclient.Dial(t, g.Source(lab.AllSquash), "")
	lab.Check(t, Write(t.Context(), c, c.Top.Handle, Size{Bytes: 1000}))
	tracker := start(t, c, Config{}, normalPace)
	lab.Check(t, tracker.Grow(5000, 1))
	if s := tracker.Stat(share); s.TotalBytes != 1000 || s.FreeBytes != 0 {
		t.Errorf("got %+v", s)
	}
}

func TestVolumeWithNoSizeShowsTheShareAndSurveysOwners(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	c := labclient.Dial(t, g.Source(lab.AllSquash), "")
	c.Put("file", nil)
	table, err := owners.Open(t.Context(), owners.Config{Client: c.Client, Root: c.Root}, c.Top)
	lab.Check(t, err)
	t.Cleanup(table.Close)
	if !table.NeedsSurvey() {
		t.Error("existing data counts as surveyed")
	}
	tracker := start(t, c, Config{Owners: table}, quick)
	lab.Eventually(t, "the owners are surveyed", func() bool { return !table.NeedsSurvey() })
	if got := tracker.Stat(share); got != share {
		t.Errorf("got %+v", got)
	}
}

func TestVolumeWithNoSizeIsSilentAtFirst(t *testing.T) {
	proxy := lab.StartProxy(t, lab.StartGanesha(t, lab.GaneshaConfig{}).Endpoint)
	c := labclient.Dial(t, proxy.Source(lab.AllSquash), "vers=3")
	c.Mkdir(".fusenfs")
	pace := quick
	pace.unsized = normalPace.unsized
	tracker := start(t, c, Config{}, pace)
	proxy.TakeCounts()
	lab.Check(t, tracker.Grow(100, 1))
	time.Sleep(10 * pace.idle)
	tracker.Close()
	if counts := proxy.TakeCounts(); counts.Total() > 0 {
		t.Errorf("it made the calls %v", counts)
	}
}

func TestLeftoversOfDeadMountsAreCleared(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	meta := g.Path(lab.NoSquash, ".fusenfs")
	lab.Run(t, "sh", "-ec", `mkdir "$0"; cd "$0"
		echo '{"version":1,"added":{"bytes":400,"inodes":4}}' > usage.mount-DEAD
		touch -d '2 hours ago' usage.mount-DEAD usage.walk owners.list.draft-X volume`, meta)
	c := labclient.Dial(t, g.Source(lab.NoSquash), "")
	lab.Check(t, Write(t.Context(), c, c.Top.Handle, Size{Bytes: 1000}))
	tracker := start(t, c, Config{}, quick)
	lab.Eventually(t, "only live files are left", func() bool {
		return strings.Join(strings.Fields(lab.Run(t, "ls", meta)), " ") == "size usage volume"
	})
	awaitUsage(t, tracker, amount{0, 1})
}

func TestBriefMountsShareOneCounter(t *testing.T) {
	g := lab.StartGanesha(t, lab.GaneshaConfig{})
	c := labclient.Dial(t, g.Source(lab.AllSquash), "")
	lab.Check(t, Write(t.Context(), c, c.Top.Handle, Size{Bytes: 1000}))
	c.Put(".fusenfs/usage.walk", nil)
	patient := normalPace
	patient.farewell = lab.Patience
	for range 5 {
		tracker := start(t, c, Config{}, patient)
		lab.Check(t, tracker.Grow(100, 1))
		tracker.Close()
	}
	if tracker := start(t, c, Config{ReadOnly: true}, patient); usage(tracker) != (amount{500, 5}) {
		t.Errorf("the usage is %+v", usage(tracker))
	}
	if files := lab.Run(t, "ls", g.Path(lab.AllSquash, ".fusenfs")); strings.Count(files, counterPrefix) != 1 {
		t.Errorf("the files are %s", files)
	}
}

func TestReconcile(t *testing.T) {
	for name, c := range map[string]struct{ estimate, walked, added, removed, want int64 }{
		"a quiet walk is exact":                   {500, 300, 0, 0, 300},
		"a write that the walk saw":               {800, 800, 800, 0, 800},
		"a write that it missed":                  {800, 0, 800, 0, 800},
		"a file that it saw, removed since":       {0, 800, 800, 800, 0},
		"more error than the changes account for": {5000, 300, 100, 0, 400},
	} {
		meanwhile := counter{amount{Bytes: c.added}, amount{Bytes: c.removed}}
		if got := reconcile(amount{Bytes: c.estimate}, amount{Bytes: c.walked}, meanwhile); got.Bytes != c.want {
			t.Errorf("%s: got %d, want %d", name, got.Bytes, c.want)
		}
	}
}
