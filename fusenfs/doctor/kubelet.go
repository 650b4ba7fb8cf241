package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// usualKubeletDir is the default of the kubelet's --root-dir.
const usualKubeletDir = "/var/lib/kubelet"

// podResourcesSocket matches a kubelet's line in /proc/net/unix. The kubelet binds the socket
// under a random number and renames it, and the table keeps the name that was bound.
var podResourcesSocket = regexp.MustCompile(`(?m)^\S+:(?: +\S+){6} (/.*)/pod-resources/(?:\d+|kubelet\.sock)$`)

// kubeletDirs returns the --root-dir of each kubelet in the network namespace of our parent,
// which in a pod with hostPID is a part of the node's container runtime.
//
// The socket is the one sign that spells the directory as the kubelet's requests will. Rootless
// k3s has no kubelet process whose arguments could be read, and its /var/lib/kubelet exists but
// is another directory.
func kubeletDirs() []string {
	var dirs []string
	for _, match := range podResourcesSocket.FindAllStringSubmatch(thisMachine.read(fmt.Sprintf("proc/%d/net/unix", os.Getppid())), -1) {
		dirs = append(dirs, match[1])
	}
	slices.Sort(dirs)
	return slices.Compact(dirs)
}

// guessKubeletDir is for a caller who named no directory.
func guessKubeletDir() string {
	if dirs := kubeletDirs(); len(dirs) > 0 {
		return dirs[0]
	}
	return usualKubeletDir
}

// CheckKubeletDir checks that dir is the kubelet's --root-dir. Another path to the same
// directory will not do, because the plugin's container has only the one that it is given.
func CheckKubeletDir(dir string) Finding {
	switch dirs := kubeletDirs(); {
	case len(dirs) == 0:
		return skipped("no kubelet can be seen from here")
	case slices.Contains(dirs, filepath.Clean(dir)):
		return ok("the kubelet uses %s", dir)
	default:
		return fault("the kubelet of this node uses %s, not %s", strings.Join(dirs, " or "), dir).
			fix("upgrade the chart with --set kubeletDir=%s", dirs[0])
	}
}
