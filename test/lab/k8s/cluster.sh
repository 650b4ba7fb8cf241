#!/bin/bash
# Run a rootless Kubernetes cluster until SIGTERM, as root in a private network namespace.
# Root only prepares a host for it: every Kubernetes process runs as an ordinary user under RootlessKit.
# usage: cluster.sh EMPTY_DIR CACHE_DIR      (tools: setup.sh; settings: env.sh; logs: EMPTY_DIR/log)
set -euo pipefail
. "$(dirname "$0")/env.sh"
dir=$1 tools=$2 uid=4243

if [ $$ != 1 ]; then
	# The repository may lie where the cluster's user cannot read.
	install -d "$dir"/{recipe,tools,etc}
	install -m 755 "$(dirname "$0")"/*.sh "$dir/recipe"
	install -d -o $uid "$dir" "$dir/log"

	cgroups=()
	# shellcheck disable=SC2317 # the trap calls it
	finish() {
		{ kill -KILL "${child:-}" && wait; } 2>/dev/null || true
		for cgroup in "${cgroups[@]}"; do retry 60 find "$cgroup" -depth -type d -delete; done
	}
	trap finish EXIT
	trap 'exit 0' TERM INT
	for c in $CGROUPS; do # always below the caller's own cgroup
		parent=/sys/fs/cgroup/$c$(awk -F: -v c="$c" '$2 == c || $2 == "name=" c {print $3}' /proc/self/cgroup)
		cgroup=$(mktemp -d "${parent%/}/fusenfs-e2e.XXXXXX")
		cgroups+=("$cgroup")
		if [ "$c" = cpuset ]; then
			for f in cpus mems; do cat "$parent/cpuset.$f" >"$cgroup/cpuset.$f"; done
			echo 1 >"$cgroup/cgroup.clone_children"
		fi
		chown -R $uid "$cgroup"
		echo "$cgroup"
	done >"$dir/cgroups"

	unshare --mount --pid --fork --kill-child --mount-proc "$dir/recipe/cluster.sh" "$dir" "$tools" &
	child=$!
	wait
	exit 1
fi

# From here on this is pid 1 of the cluster, with mounts of its own.
while read -r cgroup; do echo $$ >"$cgroup/cgroup.procs"; done <"$dir/cgroups"
mount --bind "$tools" "$dir/tools"
mount --rbind "$dir" "$STATE"
mount -t tmpfs -o mode=755 tmpfs "$STATE/etc"
cd "$STATE/etc"
{ cat /etc/passwd; echo "cluster:x:$uid:$uid::$STATE:/bin/sh"; } >passwd
# For hostUsers: false, the kubelet wants a further block of ids for each pod that it could run.
blocks=1
[ "$PLATFORM" != k3s-rootless ] || blocks=$((1 + MAX_PODS))
echo "cluster:200000:$((blocks * 65536))" | tee subuid >subgid
echo "nameserver 127.0.0.1" >resolv.conf
for file in *; do [ ! -e "/etc/$file" ] || mount --bind "$file" "/etc/$file"; done
mknod -m 666 tun c 10 200
mount --bind tun /dev/net/tun

# The default network of slirp4netns, 10.0.2.0/24, would hide one of the tests' servers.
cd "$STATE"
HOME=$STATE USER=cluster PATH=$STATE/tools/kubernetes/bin:/usr/sbin:/usr/bin:/sbin:/bin \
	setpriv --reuid $uid --regid $uid --clear-groups \
	rootlesskit --state-dir "$STATE/rootlesskit" --net slirp4netns --mtu 65520 --cidr 10.41.0.0/24 \
	--disable-host-loopback --port-driver builtin --publish "127.0.0.1:$API_PORT:6443/tcp" \
	--copy-up /etc ${CGROUPS:+--cgroupns} "$STATE/recipe/control-plane.sh" &
wait # also reaps orphans
