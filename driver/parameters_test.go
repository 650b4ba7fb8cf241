package driver

import (
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"fusenfs.io/csi/driver/volume"
)

type pairs = map[string]string

func plan(class pairs, mountFlags ...string) (volume.Plan, error) {
	p, err := parseParameters(class, volumeKeys)
	if err != nil {
		return volume.Plan{}, err
	}
	return planVolume(&csi.CreateVolumeRequest{Name: "pvc-1", VolumeCapabilities: []*csi.VolumeCapability{{
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{MountFlags: mountFlags}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
	}}}, p)
}

func TestUntidyClassesGiveTheSameVolume(t *testing.T) {
	want := "v1:nas#/export#apps/db#" + volume.KeyOf("pvc-1") + "#archive#vers=3,serverUID=7"
	for _, class := range []pairs{
		{"server": "nas", "share": "/export", "subDir": "apps/db", "onDelete": "archive", "serverUID": "7", "nfsvers": "3"},
		{"SERVER ": " NAS\n", " Share": "export//", "subdir": " /apps//db/ ", "ONDELETE": "Archive", "mountoptions": "ServerUID=7, vers=3,"},
		{
			"server": "nas", "Server": "nas ", "share": "/export/", "subDir": "apps/${ PVC.metadata.name }", "csi.storage.k8s.io/pvc/name": "db",
			"onDelete": "archive", "serverUID": "7", "vers": "3", "mountOptions": "nfsvers=3,noatime", "nolock": "false", "uid": "",
		},
	} {
		if got, err := plan(class, "hard"); err != nil || got.ID() != want {
			t.Errorf("%q gives %s, %v; want %s", class, got.ID(), err, want)
		}
	}
}

func TestBadParametersAreNamed(t *testing.T) {
	for want, class := range map[string]pairs{
		"server and share":       {"server": ""},
		"given twice":            {"SERVER": "other"},
		`"sharee"`:               {"sharee": "/"},
		"retain or archive":      {"onDelete": "keep"},
		"octal":                  {"mountPermissions": "0778"},
		`is "17777"`:             {"mountPermissions": "17777"},
		"uid is":                 {"uid": "-1"},
		"gid is":                 {"gid": "4294967295"},
		"enforceCapacity":        {"enforceCapacity": "on"},
		"unknown variable":       {"subDir": "${pvc.metadata.name"},
		"not a directory's name": {"subDir": "${pvc.metadata.name}", "csi.storage.k8s.io/pvc/name": "a/b"},
		"control character":      {"subDir": "a\nb"},
		"255 bytes":              {"subDir": strings.Repeat("a", 256)},
		"the limit is 1024":      {"subDir": strings.Repeat("a/", 600)},
		"contradict":             {"vers": "3", "mountOptions": "vers=4.1"},
		"7,ownership=native":     {"serverUID": "7,ownership=native"},
	} {
		class["share"] = "/export"
		if _, set := class["server"]; !set {
			class["server"] = "nas"
		}
		_, err := plan(class)
		if answer := statusOf(err); answer.Code() != codes.InvalidArgument || !strings.Contains(answer.Message(), want) {
			t.Errorf("%.80q gives %v, want InvalidArgument with %s", class, answer, want)
		}
	}
}

func TestSnapshotsInheritTheConnectionOnTheSameServer(t *testing.T) {
	from, err := volume.ParseID("v1:nas#/export#pvc-1###vers=3,port=3049,ownership=native,serverUID=7")
	if err != nil {
		t.Fatal(err)
	}
	for want, class := range map[string]pairs{
		"nas:/export vers=3,port=3049,serverUID=7":   nil,
		"nas:/backup vers=3,port=3049,serverUID=8":   {"share": "/backup", "serverUID": "8"},
		"nas:/export vers=4.1,port=3049,serverUID=7": {"mountOptions": "vers=4.1"},
		"other:/export ownership=native":             {"server": "other", "ownership": "native"},
	} {
		p, err := parseParameters(class, snapshotKeys)
		if err != nil {
			t.Fatal(err)
		}
		share, err := snapshotShare(from.Share, p, nil)
		if got := share.Source.String() + " " + share.Options.ConnectionOptions(); err != nil || got != want {
			t.Errorf("%q gives %s, %v; want %s", class, got, err, want)
		}
	}
}

func TestTheNodeMountsTheDirectoryThatWasMeant(t *testing.T) {
	stage := func(id string, attributes pairs) (wanted, error) {
		return parseWanted(&csi.NodeStageVolumeRequest{VolumeId: id, VolumeContext: attributes, VolumeCapability: &csi.VolumeCapability{
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		}})
	}
	for _, subDir := range []string{"/ apps/my db", "apps/my db /", "apps / my db"} {
		made, err := plan(pairs{"server": "nas", "share": "/export", "subDir": subDir})
		if err != nil {
			t.Fatal(err)
		}
		w, err := stage(made.ID(), parameters{}.attributes(made.Volume))
		if err != nil || w.Dir != "apps/my db" || made.Dir != w.Dir {
			t.Errorf("%q makes %q and mounts %q, %v", subDir, made.Dir, w.Dir, err)
		}
	}
	if w, err := stage("nas#export#", pairs{"subDir": "db"}); statusOf(err).Code() != codes.InvalidArgument {
		t.Errorf("a subDir that the handle lacks mounts %s, %v", w.Directory(), err)
	}
	if w, err := stage("nas#export#db", pairs{"subDir": "db/"}); err != nil || w.Dir != "db" {
		t.Errorf("a subDir that repeats the handle's mounts %s, %v", w.Directory(), err)
	}
}
