//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// testMovedServer follows docs/moving.md, for a NAS whose old address has already stopped answering.
func testMovedServer(t *testing.T, c *cluster) {
	nas := lab.StartGanesha(t, lab.GaneshaConfig{Lease: 90 * time.Second})
	old, n := nas.Host, c.newTenant(t)
	n.createClass("moving", old, lab.RootSquash, "")
	w := n.startWriter("moving")
	volume := n.get("pvc/data", "{.spec.volumeName}")

	nas.Renumber()
	c.helm(t, "upgrade", "--wait", fmt.Sprintf(`--set-json=movedServers=[{"from": %q, "to": %q}]`, old, nas.Host))
	w.carriesOn("the move")
	w.finish()

	n.deletePods()
	n.kubectl("delete", "pvc/data")
	n.await("pv/"+volume, "delete")
	_, err := os.Stat(nas.Path(lab.RootSquash, volume))
	lab.ExpectError(t, "the deleted volume's directory", err, os.ErrNotExist)
}

func TestChartRendersMovedServers(t *testing.T) {
	objects, err := render(t, `movedServers: [{from: " NAS.example. ", to: "[FD00::1]"}, {from: nas.example, to: "fd00:0:0:0:0:0:0:01"},
  {from: "fd00::1", to: "::1"}, {from: 192.0.2.1, to: nas.example}]`)
	lab.Check(t, err)
	for _, name := range []string{"DaemonSet/fusenfs-node", "Deployment/fusenfs-controller"} {
		contains(t, objects[name], `"--moved-server=NAS.example.=[FD00::1]"`, `"--moved-server=192.0.2.1=nas.example"`)
	}
	for moves, want := range map[string]string{
		`{from: a}`:                                                "to",
		`{from: a, to: ""}`:                                        "only a host name",
		`{from: a, to: "b:2049"}`:                                  "no port or path",
		`{from: "a:/export", to: b}`:                               "no port or path",
		`{from: a, to: "1::2::3"}`:                                 "only a host name",
		`{from: a, to: "1:2:3:4::5:6:7:8"}`:                        "only a host name",
		`{from: a, to: b}, {from: A., to: c}`:                      "both b and c",
		`{from: a, to: A}`:                                         "circle",
		`{from: a, to: b}, {from: c, to: a}, {from: b, to: c}`:     "circle",
		`{from: "fd00::1", to: b}, {from: b, to: "[fd00:0::001]"}`: "circle",
	} {
		_, err := render(t, "movedServers: ["+moves+"]")
		contains(t, fmt.Sprint(err), want)
	}
}
