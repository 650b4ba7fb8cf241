#!/bin/bash
# In the guest: control knfsd, whose exports are on /dev/vda.
# usage: knfsd.sh BUILD FUNCTION [ARGUMENT...]
set -euo pipefail
build=$1
PATH=$build/packages/usr/sbin:$PATH

load_modules() {
	local module
	while read -r module; do
		[ -d "/sys/module/${module//-/_}" ] || busybox insmod "$build/modules/$1/$module.ko"
	done <"$build/modules/$1/order"
}

prepare() {
	mkdir -p /export /run/rpcbind /var/lib/nfs
	mount -t tmpfs tmpfs /var/lib/nfs
	mkdir /var/lib/nfs/{sm,sm.bak,rpc_pipefs,nfsdcld}
	touch /var/lib/nfs/{etab,rmtab}
	mount -t nfsd nfsd /proc/fs/nfsd
	mount -t rpc_pipefs pipefs /var/lib/nfs/rpc_pipefs
	echo 20049 >/proc/sys/fs/nfs/nlm_tcpport
	printf '%s\n' '127.0.0.1 localhost guest' '192.168.76.2 host' >/etc/hosts
	rm -rf /etc/nfs.conf.d
	printf '%s\n' '[general]' pipefs-directory=/var/lib/nfs/rpc_pipefs '[exports]' rootdir=/export >/etc/nfs.conf
	cat >/etc/exports <<-END
		/     *(ro,fsid=0,insecure,no_subtree_check)
		/none *(rw,fsid=1,insecure,no_subtree_check,no_root_squash)
		/root *(rw,fsid=2,insecure,no_subtree_check,root_squash)
		/all  *(rw,fsid=3,insecure,no_subtree_check,all_squash)
		/priv *(rw,fsid=4,secure,no_subtree_check,no_root_squash)
	END
	rpcbind
	rpc.statd --no-notify
	nfsdcld # without its records of clients, nothing can be reclaimed after a restart
}

start() {
	mountpoint -q /export || mount -t ext4 -o usrquota /dev/vda /export
	for name in none root all priv; do
		install -d -m 1777 /export/$name
		# An NFSv4 client changes export, and so options, only at a mount point.
		mountpoint -q /export/$name || mount --bind /export/$name /export/$name
	done
	exportfs -ra
	rpc.mountd --foreground --port 20048 &>/dev/null &
	echo $! >/run/mountd.pid
	rpc.nfsd --lease-time 30 --grace-time 20 -V 3 -V 4.0 -V 4.1 -V 4.2 8
}

# On a first start nfsd finds no clients to wait for and skips its grace period, but lockd sits out its own.
# Until that is over files open as usual, and none is delegated.
end_grace() {
	echo Y >/proc/fs/lockd/nlm_end_grace
}

stop() {
	rpc.nfsd 0
	kill "$(cat /run/mountd.pid)"
	exportfs -ua
	exportfs -f
}

# tlshd is Debian 13's, so it runs with that release's libraries.
start_tlshd() {
	local libraries=$build/tlshd/usr/lib/x86_64-linux-gnu
	load_modules tls
	openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=knfsd.test \
		-addext subjectAltName=DNS:knfsd.test -out /run/tls.crt -keyout /run/tls.key
	printf '%s\n' '[authenticate.server]' x509.certificate=/run/tls.crt x509.private_key=/run/tls.key >/run/tlshd.conf
	"$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$build/tlshd/usr/sbin/tlshd" -s -c /run/tlshd.conf &>/run/tlshd.log &
	# It is ready once it has joined a multicast group of generic netlink, which is protocol 16.
	until awk '$2 == 16 && $3 != 0 && $4 !~ /^0+$/ {found = 1} END {exit !found}' /proc/net/netlink; do
		kill -0 $! || { cat /run/tlshd.log && false; }
		sleep 0.2
	done
}

join_realm() { # whose files are in $1
	local options=no_subtree_check,sec=krb5:krb5i:krb5p
	load_modules kerberos
	cp "$1"/{krb5.conf,idmapd.conf,passwd,group} /etc
	cp "$1/nfs.keytab" /etc/krb5.keytab
	rpc.idmapd
	rpc.svcgssd -n
	for name in krb krbpriv; do
		install -d -m 1777 /export/$name
		mount --bind /export/$name /export/$name
	done
	exportfs -i -o "$options,ro,fsid=0,secure" '*:/'
	exportfs -i -o "$options,rw,fsid=5,insecure" '*:/krb'
	exportfs -i -o "$options,rw,fsid=6,secure" '*:/krbpriv'
}

mount_new() { # on $1, a filesystem that the rest of the arguments make
	local image
	image=$(mktemp)
	truncate -s 512M "$image"
	"${@:2}" "$image"
	mkdir "$1"
	mount -o loop "$image" "$1"
	rm "$image"
	chmod 1777 "$1"
}

make_btrfs() {
	load_modules btrfs
	mount_new "$1" mkfs.btrfs -q
	for name in one two; do
		btrfs -q subvolume create "$1/$name"
		chmod 1777 "$1/$name"
		echo $name >"$1/$name/file"
	done
	btrfs -q subvolume snapshot -r "$1/one" "$1/snapshot"
}

make_nested() {
	mount_new "$1" mkfs.ext4 -q -Eassume_storage_prezeroed=1
	echo parent >"$1/file"
	mount_new "$1/child" mkfs.ext4 -q -Eassume_storage_prezeroed=1
	echo child >"$1/child/file"
	rmdir "$1"/{,child/}lost+found
}

add_export() { # PATH MAKER OPTIONS
	exec 9</run
	flock 9 # against another test's exportfs and insmod
	"$2" "/export$1"
	exportfs -i -o "rw,insecure,no_subtree_check${3:+,$3}" "*:$1"
}

remove_export() {
	flock /run exportfs -u "*:$1"
	umount --lazy "/export$1"
}

"${@:2}"
