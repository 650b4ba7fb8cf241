package driver

import (
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"fusenfs.io/csi/driver/volume"
	"fusenfs.io/csi/fusenfs/options"
)

// The driver's own parameters, in lower case. All others are mount options.
const (
	serverKey           = "server"
	shareKey            = "share"
	subDirKey           = "subdir"
	mountOptionsKey     = "mountoptions"
	mountPermissionsKey = "mountpermissions"
	onDeleteKey         = "ondelete"
	uidKey              = "uid"
	gidKey              = "gid"
	enforceCapacityKey  = "enforcecapacity"

	ephemeralKey = "csi.storage.k8s.io/ephemeral"
)

var (
	volumeKeys   = []string{"server", "share", "subDir", "mountOptions", "mountPermissions", "onDelete", "uid", "gid", "enforceCapacity"}
	snapshotKeys = []string{"server", "share", "mountOptions"}
	// Kubernetes and its sidecars add keys of their own.
	kubernetesPrefixes = []string{"csi.storage.k8s.io/", "storage.kubernetes.io/"}

	templateVariable = regexp.MustCompile(`\$\{[^}]*\}?`)
	templateKeys     = map[string]string{
		"${pvc.metadata.name}":      "csi.storage.k8s.io/pvc/name",
		"${pvc.metadata.namespace}": "csi.storage.k8s.io/pvc/namespace",
		"${pv.metadata.name}":       "csi.storage.k8s.io/pv/name",
	}
)

// parameters holds the parameters of a class or the attributes of a volume.
type parameters struct {
	values map[string]string // trimmed, under keys in lower case
	lists  []string          // the mount options among them
}

// parseParameters refuses a key that is neither among own nor a mount option.
func parseParameters(given map[string]string, own []string) (parameters, error) {
	p := parameters{values: map[string]string{}}
	for _, typed := range slices.Sorted(maps.Keys(given)) {
		key, value := strings.ToLower(strings.TrimSpace(typed)), strings.TrimSpace(given[typed])
		if earlier, repeated := p.values[key]; repeated && earlier != value {
			return p, volume.ErrInvalid.Errorf("parameter %.80q is given twice, as %.80q and %.80q: remove one", typed, earlier, value)
		}
		p.values[key] = value
		if key == mountOptionsKey {
			p.lists = append(p.lists, value)
		}
		if slices.ContainsFunc(own, func(name string) bool { return strings.EqualFold(name, key) }) ||
			slices.ContainsFunc(kubernetesPrefixes, func(prefix string) bool { return strings.HasPrefix(key, prefix) }) {
			continue
		}
		option, known, err := options.FromParameter(key, value)
		if err != nil {
			return p, invalid(err)
		}
		if !known {
			return p, volume.ErrInvalid.Errorf("there is no parameter %.80q: use %s, or a mount option", typed, strings.Join(own, ", "))
		}
		if option != "" {
			p.lists = append(p.lists, option)
		}
	}
	return p, nil
}

func (p parameters) source() (options.Source, error) {
	if p.values[serverKey] == "" || p.values[shareKey] == "" {
		return options.Source{}, volume.ErrInvalid.Errorf("the parameters server and share are required, such as server: nas.example and share: /export")
	}
	source, err := options.NewSource(strings.TrimRight(p.values[serverKey], "/"), p.values[shareKey])
	return source, invalid(err)
}

// share joins the parameters with a capability's mount flags and the certificates in a Secret.
func (p parameters) share(mountFlags []string, secrets map[string]string) (volume.Share, error) {
	source, err := p.source()
	if err != nil {
		return volume.Share{}, err
	}
	mount, err := parseOptions(secrets, options.Join(p.lists, mountFlags))
	return volume.Share{Source: source, Options: mount}, err
}

func parseOptions(secrets map[string]string, lists []string) (options.Mount, error) {
	mount, err := options.Parse(lists...)
	if err == nil {
		err = mount.LoadCertificates(secrets)
	}
	return mount, invalid(err)
}

// dir returns subDir with its variables filled in. It is empty if that is the share itself.
func (p parameters) dir() (string, error) {
	var err error
	subDir := p.values[subDirKey]
	expanded := templateVariable.ReplaceAllStringFunc(subDir, func(variable string) string {
		key, known := templateKeys[strings.ToLower(strings.ReplaceAll(variable, " ", ""))]
		switch value := p.values[key]; {
		case !known:
			err = volume.ErrInvalid.Errorf("subDir %.200q has the unknown variable %.80s: use %s",
				subDir, variable, strings.Join(slices.Sorted(maps.Keys(templateKeys)), ", "))
		case value == "":
			err = volume.ErrInvalid.Errorf("subDir %.200q uses %s, which has no value: run csi-provisioner with --extra-create-metadata", subDir, variable)
		case !isName(value):
			err = volume.ErrInvalid.Errorf("subDir %.200q uses %s, whose value %.80q is not a directory's name", subDir, variable, value)
		}
		return p.values[key]
	})
	if err != nil {
		return "", err
	}
	// Attributes are trimmed too, so a name with a space at its edge would lead a node astray.
	names := strings.Split(expanded, "/")
	for i, name := range names {
		names[i] = strings.TrimSpace(name)
	}
	return volume.CleanDir(strings.Join(names, "/"))
}

func isName(text string) bool { return text != "." && text != ".." && !strings.Contains(text, "/") }

// root returns the owner and mode that the volume's top directory is to show.
func (p parameters) root() (root volume.Root, err error) {
	if root.UID, err = p.id(uidKey); err != nil {
		return root, err
	}
	if root.GID, err = p.id(gidKey); err != nil {
		return root, err
	}
	if text := p.values[mountPermissionsKey]; text != "" {
		mode, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(text), "0o"), 8, 12)
		if err != nil {
			return root, volume.ErrInvalid.Errorf(`mountPermissions is %.80q: write an octal mode in quotes, such as "0775"`, text)
		}
		// As in csi-driver-nfs, zero leaves the mode alone.
		if mode != 0 {
			root.Mode = new(uint32(mode))
		}
	}
	return root, nil
}

func (p parameters) id(key string) (*uint32, error) {
	id, ok := parseOwnerID(p.values[key])
	if !ok {
		return nil, volume.ErrInvalid.Errorf("%s is %.80q: write a number from 0 to %d", key, p.values[key], uint32(math.MaxUint32-1))
	}
	return id, nil
}

// parseOwnerID reads a uid or gid. An empty text is none, and no mistake.
func parseOwnerID(text string) (id *uint32, ok bool) {
	if n, err := strconv.ParseUint(text, 10, 32); err == nil && n != math.MaxUint32 {
		return new(uint32(n)), true
	}
	return nil, text == ""
}

func (p parameters) enforceCapacity() (bool, error) {
	switch text := p.values[enforceCapacityKey]; strings.ToLower(text) {
	case "true":
		return true, nil
	case "false", "":
		return false, nil
	default:
		return false, volume.ErrInvalid.Errorf(`enforceCapacity is %.80q: write "true" or "false"`, text)
	}
}

// attributes returns what a node needs to mount the volume, besides the class's mount options.
func (p parameters) attributes(v volume.Volume) map[string]string {
	attributes := map[string]string{"server": v.Source.Server, "share": v.Source.Path, "subDir": v.Dir}
	if list := strings.Join(p.lists, ","); list != "" {
		attributes["mountOptions"] = list
	}
	return attributes
}
