//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

// formerVolume is a bound pair as another provisioner leaves it. That one is no longer running.
const formerVolume = `
apiVersion: v1
kind: PersistentVolume
metadata:
  name: NAME
  annotations: {pv.kubernetes.io/provisioned-by: PROVISIONER}
  finalizers: [external-provisioner.volume.kubernetes.io/finalizer, kubernetes.io/pv-protection]
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteMany]
  persistentVolumeReclaimPolicy: Delete
  storageClassName: former
  mountOptions: [hard, nfsvers=4.1]
  SOURCE
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: db
  annotations: {meta.helm.sh/release-name: shop, volume.kubernetes.io/storage-provisioner: PROVISIONER}
spec: {storageClassName: former, volumeName: NAME, accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}}`

// testMigration runs the commands of docs/migration.md.
func testMigration(t *testing.T, c *cluster) {
	page, err := os.ReadFile(c.file("docs/migration.md"))
	lab.Check(t, err)
	changes := regexp.MustCompile(`(?m)^change='.*'$`).FindAllString(string(page), -1)
	steps := regexp.MustCompile("(?s)```sh\n(pv=.*?)```").FindSubmatch(page)
	if len(changes) != 3 || steps == nil {
		t.Fatalf("the page has the changes %q and the steps %q", changes, steps)
	}
	for i, former := range []struct{ name, provisioner, source string }{
		{"pvc-1", "nfs.csi.k8s.io", `csi: {driver: nfs.csi.k8s.io, volumeHandle: "nas.example#export#pvc-1##", volumeAttributes: {
			server: nas.example, share: /export, subdir: pvc-1, mountPermissions: "0", csi.storage.k8s.io/pv/name: pvc-1,
			storage.kubernetes.io/csiProvisionerIdentity: 1700000000000-8081-nfs.csi.k8s.io}}`},
		{"shop-db-pvc-1234", "cluster.local/nfs-subdir-external-provisioner", "nfs: {server: nas.example, path: /export/shop-db-pvc-1234}"},
	} {
		t.Run(former.name, func(t *testing.T) {
			t.Parallel()
			n, onNAS := c.newTenant(t), strings.NewReplacer("nas.example", c.nas.Host, "/export", lab.NoSquash, "#export", "#"+lab.NoSquash[1:], "\t", " ")
			move := func(change, driver string) {
				cmd := exec.Command("sh", "-ec", "namespace="+n.namespace+" claim=db\n"+onNAS.Replace(change)+"\n"+string(steps[1]))
				cmd.Dir, cmd.Env = lab.TempDir(t), append(c.tool("kubectl").Env, "PATH="+filepath.Join(*cache, "kubernetes/bin"))
				must(t, cmd)
				n.await("pvc/db", "jsonpath={.status.phase}=Bound")
				equal(t, "the volume", n.get("pv/"+former.name, "{.spec.csi.driver} {.spec.persistentVolumeReclaimPolicy}"), driver+" Retain")
				equal(t, "the claim's release", n.get("pvc/db", `{.metadata.annotations.meta\.helm\.sh/release-name}`), "shop")
			}
			lab.Run(t, "sh", "-ec", `mkdir "$1"; cd "$1"; echo rows >table; chown 999:998 table`, "sh", c.nas.Path(lab.NoSquash, former.name))
			n.create("%s", strings.NewReplacer("NAME", former.name, "PROVISIONER", former.provisioner, "SOURCE", onNAS.Replace(former.source)).Replace(formerVolume))
			n.await("pvc/db", "jsonpath={.status.phase}=Bound")

			move(changes[i], "csi.fusenfs.io")
			const look, want = "cat table; stat -c %u:%g table", "rows\n999:998"
			n.start(podSpec{name: "moved", volume: claimed("db")}).expect(look, want)
			if i == 0 {
				n.bind(claim{source: "{kind: PersistentVolumeClaim, name: db}"})
				n.start(podSpec{name: "clone"}).expect(look, want)
				n.deletePods()
				move(changes[2], "nfs.csi.k8s.io")
			}
		})
	}
}
