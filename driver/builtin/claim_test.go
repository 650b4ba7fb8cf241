package builtin

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/resource"

	"fusenfs.io/csi/test/lab"
)

const (
	claimKey = "persistentvolumeclaims/fusenfs-server"
	localKey = "persistentvolumes/fusenfs-server-storage"

	twoNodes = `
nodes/a: {metadata: {labels: {kubernetes.io/hostname: host-a}}, spec: {taints: [{key: control-plane}]}}
nodes/b: {metadata: {labels: {kubernetes.io/hostname: host-b}}}
storageclasses/ours: {provisioner: csi.fusenfs.io, metadata: {annotations: {storageclass.kubernetes.io/is-default-class: "true"}}}`
	withDefault = twoNodes + `
storageclasses/disks: {metadata: {annotations: {storageclass.kubernetes.io/is-default-class: "true"}}}`
	dataVolume = `
persistentvolumes/data: {spec: &data {storageClassName: old, capacity: {storage: 10Gi}, persistentVolumeReclaimPolicy: Retain,
  claimRef: {namespace: storage, name: fusenfs-server, uid: "1"}}}`
	dataClaim = dataVolume + `
persistentvolumeclaims/fusenfs-server: {spec: {volumeName: data, resources: {requests: {storage: 10Gi}}}}`
	localClaim = `
persistentvolumes/fusenfs-server-storage: {spec: {storageClassName: fusenfs-server-disk, local: {path: /srv},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, values: [host-a]}]}]}}}}
persistentvolumeclaims/fusenfs-server: {spec: {volumeName: fusenfs-server-storage}}`
)

func sized(s Storage) Storage {
	if s.Size.IsZero() {
		s.Size = resource.MustParse("10Gi")
	}
	return s
}

func TestClaimLeadsToTheData(t *testing.T) {
	for name, test := range map[string]struct {
		existing  string
		values    Storage
		created   []string
		key, want string
	}{
		"a default class":             {withDefault, Storage{}, []string{claimKey}, claimKey, `"storageClassName":"disks"`},
		"no default class but ours":   {twoNodes, Storage{}, []string{"pods/" + directoryPod, localKey, claimKey}, localKey, `"values":["host-b"]`},
		"a directory with no node":    {withDefault, Storage{HostPath: "/srv"}, []string{localKey, claimKey}, localKey, `"path":"/srv"`},
		"a new default class":         {withDefault + localClaim, Storage{}, nil, localKey, "Prune=false"},
		"a claim of another class":    {withDefault + dataClaim, Storage{Node: "unused"}, nil, claimKey, "Prune=false"},
		"a larger size":               {dataClaim, Storage{Size: resource.MustParse("1Ti")}, nil, claimKey, `"storage":"1Ti"`},
		"a deleted namespace":         {withDefault + dataVolume, Storage{}, []string{claimKey}, claimKey, `"storageClassName":"old","volumeName":"data"`},
		"the same, and a named class": {dataVolume, Storage{Class: "old"}, nil, "persistentvolumes/data", `"claimRef":{"name":"fusenfs-server","namespace":"storage"}`},
		"another namespace's volume": {
			withDefault + strings.Replace(dataVolume, "namespace: storage", "namespace: other", 1), Storage{}, []string{claimKey}, "persistentvolumes/data", `"uid":"1"`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, api := newCluster(t, test.existing)
			for range 2 {
				lab.Check(t, c.EnsureClaim(t.Context(), sized(test.values)))
				api.expect(t, test.key, test.want)
				if !slices.Equal(api.created, test.created) {
					t.Errorf("created %q, want %q", api.created, test.created)
				}
			}
		})
	}
}

func TestValuesThatLeaveTheDataAreRefused(t *testing.T) {
	for want, test := range map[string]struct {
		existing string
		values   Storage
	}{
		`server.storageClassName is "new"`: {dataVolume, Storage{Class: "new"}},
		`server.hostPath is "/other"`:      {localClaim, Storage{HostPath: "/other"}},
		`server.hostPath is "/srv"`:        {dataClaim, Storage{HostPath: "/srv", Node: "host-a"}},
		`server.node is "host-b"`:          {localClaim, Storage{Node: "host-b"}},
		"set server.size to 10Gi":          {dataVolume, Storage{Size: resource.MustParse("1Ti")}},
		"data and older have both":         {dataVolume + "\npersistentvolumes/older: {spec: *data}", Storage{}},
		"set server.node":                  {`{}`, Storage{}},
		"is being deleted":                 {claimKey + `: {metadata: {deletionTimestamp: "2026-01-01T00:00:00Z"}}`, Storage{}},
	} {
		c, api := newCluster(t, test.existing)
		if err := c.EnsureClaim(t.Context(), sized(test.values)); !strings.Contains(fmt.Sprint(err), want) || len(api.created) > 0 {
			t.Errorf("got %v and created %q, want only an error with %q", err, api.created, want)
		}
	}
}

// With `kubectl apply`, the manifest's claim is made before the Job runs.
func TestClaimThatCameFirstIsLedToTheData(t *testing.T) {
	left := strings.Replace(localClaim, "local: {path: /srv},",
		`local: {path: /srv}, capacity: {storage: 10Gi}, persistentVolumeReclaimPolicy: Retain, claimRef: {namespace: storage, name: fusenfs-server, uid: "1"},`, 1)
	left = strings.Replace(left, claimKey+": {", claimKey+`: {metadata: {uid: "2"}, `, 1)
	for volume, c := range map[string]struct {
		objects string
		want    Storage
	}{
		"persistentvolumes/data": {dataVolume + "\n" + claimKey + `: {metadata: {uid: "2"}, spec: {storageClassName: old}}`, Storage{Class: "old"}},
		localKey:                 {left, Storage{HostPath: "/srv", Node: "host-a"}},
	} {
		cluster, api := newCluster(t, c.objects)
		err := cluster.EnsureClaim(t.Context(), sized(c.want))
		if owner := api.text(volume, "spec", "claimRef"); err != nil || strings.Contains(owner, "uid") {
			t.Errorf("%s still waits for %s, %v", volume, owner, err)
		}
	}

	cluster, _ := newCluster(t, dataVolume+"\npersistentvolumes/empty: {spec: {storageClassName: old}}\n"+claimKey+`: {metadata: {uid: "2"}, spec: {volumeName: empty}}`)
	if err := cluster.EnsureClaim(t.Context(), sized(Storage{Class: "old"})); err == nil || !strings.Contains(err.Error(), "both held the server's data") {
		t.Errorf("a claim that got a new, empty volume gave %v", err)
	}
}
