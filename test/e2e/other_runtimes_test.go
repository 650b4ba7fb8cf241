//go:build e2e

package e2e

import (
	"path/filepath"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// testOtherRuntimes uses a published volume as runtimes would that Debian's containerd cannot drive.
func testOtherRuntimes(t *testing.T, c *cluster) {
	n := c.newTenant(t)
	volume := n.bind(claim{})
	p := n.start(podSpec{name: "ordinary", args: "write, /data/records"})
	published := p.published(volume)
	lab.Run(t, "install", c.file("dist/e2e/workload"), filepath.Join(c.dir, "workload"))
	p.sh("echo outside >file; chown 1234:1234 file")

	t.Run("gVisor", func(t *testing.T) {
		equal(t, "under gVisor", c.onNode(t, nodes[0], underGVisor, published, `
			dmesg | grep -c 'Starting gVisor'; cd /data; cat file; stat -c %u:%g file
			mkdir sandboxed; cd sandboxed; echo inside >new; chown 1234 new; chown 5678:5678 new; chmod 640 new
			ln new link; mv link renamed; ln -s new symlink; sync new; stat -c %u:%g new`),
			"1\noutside\n1234:1234\n5678:5678")
		equal(t, "outside gVisor", must(t, p.command("cd sandboxed; cat symlink; stat -c '%u:%g %a %h' renamed")), "inside\n5678:5678 640 2")

		// A documented limit of gVisor: the pod's lock does not show in the sandbox.
		equal(t, "locked, outside gVisor", must(t, p.command("workload locked records")), "true")
		equal(t, "locked, under gVisor", c.onNode(t, nodes[0], underGVisor, published, "/workload locked /data/records"), "false")
	})

	t.Run("idmapped", func(t *testing.T) {
		equal(t, "through the idmapped mount", c.onNode(t, nodes[0], throughIDMap, published, `
			stat -c %u:%g file; mkdir mapped; echo inside >mapped/new; chown 35678:35678 mapped/new; stat -c %u mapped`),
			"31234:31234\n30000")
		equal(t, "on the volume", must(t, p.command("cat mapped/new; stat -c %u:%g mapped mapped/new")), "inside\n0:0\n5678:5678")
	})

	volume = n.bind(claim{name: "native", class: "native"})
	published = n.start(podSpec{name: "native", volume: claimed("native")}).published(volume)
	equal(t, "an idmapped mount with native ownership", c.onNode(t, nodes[0], `unshare --mount /mnt/workload idmap "$1" /var/tmp 2>&1 || true`, published),
		"mount_setattr: invalid argument")
}

// published returns where the kubelet has a pod's volume.
func (p pod) published(volume string) string {
	return p.cluster.kubeletDir + "/pods/" + p.get(p.object, "{.metadata.uid}") + "/volumes/kubernetes.io~csi/" + volume + "/mount"
}

// underGVisor runs the script $2 in a sandbox with $1 at /data.
const underGVisor = `
mkdir -p /var/gvisor/root/data; cd /var/gvisor; cp /bin/busybox /mnt/workload root; printf %s "$2" >root/script
cat >config.json <<END
{"ociVersion": "1.0.0", "root": {"path": "root"},
 "process": {"cwd": "/", "args": ["/busybox", "sh", "-e", "/script"],
  "capabilities": {"effective": ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER"], "permitted": ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER"],
   "bounding": ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER"]}},
 "mounts": [{"destination": "/proc", "type": "proc"}, {"destination": "/data", "type": "bind", "source": "$1", "options": ["rbind", "rw"]}]}
END
runsc --root /run/runsc --network none --ignore-cgroups run sandbox`

// throughIDMap runs the script $2 as the root of a pod with hostUsers: false, in an idmapped mount of $1.
const throughIDMap = `
mkdir /var/idmapped
unshare --mount sh -ec '
	/mnt/workload idmap "$1" /var/idmapped
	cd /var/idmapped
	setpriv --reuid 30000 --regid 30000 --clear-groups --inh-caps +chown --ambient-caps +chown sh -ec "$2"' sh "$@"`
