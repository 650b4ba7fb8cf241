# shellcheck shell=bash
# Settings that the scripts share. The first group may be set in the environment.
: "${PLATFORM:=kind}"    # whose nodes to imitate: kind, usernetes or k3s-rootless
: "${NODES:=2}"          # how many, up to 9
: "${API_PORT:=6443}"    # on the loopback address outside the cluster
: "${CLUSTER_DNS:=true}" # false: pods are still told of a DNS server, but none answers
# The cgroup v1 hierarchies to delegate. With none, the nodes use no cgroups at all.
: "${CGROUPS=$(awk -F: '$2 != "" {sub("name=", "", $2); printf "%s ", $2}' /proc/self/cgroup)}"
export PLATFORM NODES API_PORT CLUSTER_DNS CGROUPS

export MAX_PODS=110     # on each node
export STATE=/mnt       # where the cluster sees its directory
export API_IP=10.88.0.1 # a bridge inside RootlessKit; node N is 10.88.0.1N

# retry SECONDS COMMAND...
retry() {
	local end=$((SECONDS + $1))
	shift
	until "$@" >/dev/null 2>&1; do
		((SECONDS < end)) || { echo "timed out: $*" >&2; return 1; }
		sleep 0.5
	done
}
