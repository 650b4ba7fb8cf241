package faults_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"fusenfs.io/csi/test/lab"
)

// node is a node plugin: one process, and so one budget, for all its volumes.
type node struct {
	csi.NodeClient
	t       *testing.T
	ns      *lab.Namespace
	metrics string
}

func startNode(t *testing.T, flags ...string) node {
	n := node{t: t, ns: lab.NewNamespace(t), metrics: lab.NewLoopback(t).Address(9808)}
	endpoint := "unix://" + filepath.Join(lab.TempDir(t), "csi.sock")
	args := []string{"node", "--node-id", "node", "--endpoint", endpoint, "--metrics-address", n.metrics}
	n.ns.StartFusenfs(t, append(args, flags...)...).AwaitLog("serving CSI")
	conn, err := grpc.NewClient(endpoint, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	lab.Check(t, err)
	t.Cleanup(func() { lab.Check(t, conn.Close()) })
	n.NodeClient = csi.NewNodeClient(conn)
	return n
}

// stage mounts a static volume, and returns a process that works in it.
func (n node) stage(id string, s *server) *lab.Process {
	dir := lab.TempDir(n.t)
	_, err := n.NodeStageVolume(n.t.Context(), &csi.NodeStageVolumeRequest{
		VolumeId: id, StagingTargetPath: dir,
		VolumeContext: map[string]string{"server": s.proxy.Host, "share": s.path},
		VolumeCapability: &csi.VolumeCapability{
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER},
		},
	})
	lab.Check(n.t, err)
	return n.ns.In(dir).Process(n.t)
}

var uncommittedMetric = regexp.MustCompile(`(?m)^fusenfs_uncommitted_bytes\{.*\} (.*)$`)

// uncommitted adds up the metric of all volumes.
func (n node) uncommitted() (total int) {
	request, err := http.NewRequestWithContext(n.t.Context(), http.MethodGet, "http://"+n.metrics+"/metrics", nil)
	lab.Check(n.t, err)
	reply, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	lab.Check(n.t, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	lab.Check(n.t, err)
	for _, match := range uncommittedMetric.FindAllStringSubmatch(string(text), -1) {
		bytes, err := strconv.ParseFloat(match[1], 64)
		lab.Check(n.t, err)
		total += int(bytes)
	}
	return total
}

func TestStalledVolumeLeavesOthersRoomInTheBudget(t *testing.T) {
	t.Parallel()
	const budget, writers = 16 << 20, 6
	stalled, healthy := builtin42.newServer(t, lab.GaneshaConfig{}), builtin42.newServer(t, lab.GaneshaConfig{})
	n := startNode(t, "--buffer-size", strconv.Itoa(budget))
	stuck, free := n.stage("stalled", stalled), n.stage("healthy", healthy)
	var files []lab.File
	for i := range writers {
		files = append(files, stuck.Open(t, fmt.Sprint(i), os.O_WRONLY|os.O_CREATE))
	}

	stalled.proxy.BlackHole()
	var piled []*lab.Pending
	for i, f := range files {
		piled = append(piled, lab.Go(func() error { return f.Write(lab.Data(byte(i), budget/2+1)) }))
	}
	lab.Eventually(t, "the stalled volume to take its share", func() bool { return n.uncommitted() > budget/2-1<<20 })

	f, data := free.Open(t, "file", os.O_WRONLY|os.O_CREATE), lab.Data(9, 2*budget)
	for offset := 0; offset < len(data); offset += budget / 4 {
		lab.Check(t, finishes(t, func() error { return f.Write(data[offset : offset+budget/4]) }))
		if held := n.uncommitted(); held > budget {
			t.Errorf("%d bytes are uncommitted, with a budget of %d", held, budget)
		}
		lab.Check(t, finishes(t, f.Sync))
	}
	lab.ExpectData(t, "the healthy volume's file", healthy.stored("file"), data)
	if held := n.uncommitted(); held > budget/2 {
		t.Errorf("the stalled volume holds %d bytes, over half of the budget", held)
	}

	stalled.proxy.Heal()
	for i, f := range files {
		lab.Check(t, piled[i].Wait(t))
		lab.Check(t, finishes(t, f.Sync))
		lab.ExpectData(t, "a stalled writer's file", stalled.stored(fmt.Sprint(i)), lab.Data(byte(i), budget/2+1))
	}
	if held := n.uncommitted(); held != 0 {
		t.Errorf("%d bytes count as uncommitted after every fsync", held)
	}
}
