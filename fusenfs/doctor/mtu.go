package doctor

import (
	"net"
	"strings"
)

// slirpMTU is the largest MTU that RootlessKit gives slirp4netns.
const slirpMTU = 65520

func checkMTU() Finding {
	interfaces, err := net.Interfaces()
	if err != nil {
		return skipped("the network interfaces cannot be listed: %v", err)
	}
	return compareMTUs(thisMachine.defaultRoute(), interfaces)
}

// defaultRoute names the interface of the IPv4 default route.
func (m machine) defaultRoute() string {
	for line := range strings.Lines(m.read("proc/net/route")) {
		if f := strings.Fields(line); len(f) > 7 && f[1] == "00000000" && f[7] == "00000000" {
			return f[0]
		}
	}
	return ""
}

func compareMTUs(uplink string, interfaces []net.Interface) Finding {
	mtu := map[string]int{}
	for _, i := range interfaces {
		mtu[i.Name] = i.MTU
	}
	if mtu[uplink] == 0 {
		return skipped("there is no default route")
	}
	for _, pods := range []string{"cni0", "flannel.1", "vxlan.calico", "cilium_host"} {
		if mtu[pods] > mtu[uplink] {
			return warning("the pod network %s has MTU %d but %s has %d, so large writes may stall", pods, mtu[pods], uplink, mtu[uplink]).
				fix("set the CNI plugin's MTU to %d or less", mtu[uplink])
		}
	}
	if uplink == "tap0" && mtu[uplink] < slirpMTU {
		return warning("%s has MTU %d; slirp4netns is faster with a larger one", uplink, mtu[uplink]).
			fix("start RootlessKit or slirp4netns with --mtu=%d", slirpMTU)
	}
	return ok("%d on %s", mtu[uplink], uplink)
}
