package driver

import (
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"fusenfs.io/csi/driver/volume"
	"fusenfs.io/csi/fusenfs/options"
)

// mountRequest is what NodeStageVolume and NodePublishVolume have in common.
type mountRequest interface {
	GetVolumeId() string
	GetVolumeCapability() *csi.VolumeCapability
	GetVolumeContext() map[string]string
	GetSecrets() map[string]string
}

// wanted is a volume as a node is asked to mount it.
type wanted struct {
	volume.Volume
	id     string
	mode   *uint32 // mountPermissions
	inline bool
}

// parseWanted reads a volume's attributes, and turns to its id for what they leave out.
func parseWanted(r mountRequest) (w wanted, err error) {
	if w.id = r.GetVolumeId(); w.id == "" {
		return w, required("volume id")
	}
	if len(w.id) > volume.MaxID {
		return w, volume.ErrInvalid.Errorf("the volume id is longer than %d bytes", volume.MaxID)
	}
	flags, err := mountFlagsOf(r.GetVolumeCapability())
	if err != nil {
		return w, err
	}
	p, err := parseParameters(r.GetVolumeContext(), volumeKeys)
	if err != nil {
		return w, err
	}
	root, err := p.root()
	if err != nil {
		return w, err
	}
	w.mode, w.inline = root.Mode, p.values[ephemeralKey] == "true"

	lists := slices.Concat(p.lists, flags)
	named, idErr := volume.ParseID(w.id)
	if enforce, _ := p.enforceCapacity(); enforce && named.Key == "" {
		return w, volume.ErrInvalid.Errorf("enforceCapacity needs a volume that was provisioned from a StorageClass: remove it from the attributes")
	}
	if p.values[serverKey] == "" && p.values[shareKey] == "" && idErr == nil {
		if dir, err := p.dir(); err != nil || dir != "" && dir != named.Dir {
			return w, volume.ErrInvalid.Errorf("subDir %.200q is not the handle's directory, %s: give server and share too, or leave subDir out", p.values[subDirKey], named.Directory())
		}
		w.Volume = named
		if named.Key != "" {
			lists = withFallbacks(lists, named.Options.ConnectionOptions())
		}
	} else if w.Source, err = p.source(); err != nil {
		return w, err
	} else if w.Dir, err = p.dir(); err != nil {
		return w, err
	}
	if w.Options, err = options.Parse(lists...); err != nil {
		return w, invalid(err)
	}
	if !w.Options.OwnershipGiven && (volume.IsNFSHandle(w.id) || named.Options.Ownership == options.Native) {
		w.Options.Ownership = options.Native
	}
	if w.inline && w.Options.Certificates.NamesFiles() {
		return w, volume.ErrInvalid.Errorf("an inline volume may not read the node's files: put its certificates in a Secret, as nodePublishSecretRef")
	}
	return w, invalid(w.Options.LoadCertificates(r.GetSecrets()))
}
