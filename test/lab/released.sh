#!/bin/bash
# Build the last release from this repository's history, unless that has been done, for tests of upgrades.
# DIR gets its source, with its program as bin/fusenfs and its image, localhost/fusenfs:released, as image.tar.
# usage: released.sh DIR
set -euo pipefail
commit=9b06e55
dir=$1
[ "$(cat "$dir/commit" 2>/dev/null)" = $commit ] && exit
cd "$(dirname "$0")/../.."
umask 022

git cat-file -e "$commit^{commit}" 2>/dev/null || {
	echo "the commit $commit is not in this checkout: run git fetch --unshallow" >&2
	exit 1
}
rm -rf "$dir"
mkdir -p "$dir"
git archive $commit | tar -x -C "$dir"
cd "$dir"
CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags "-s -w -X main.version=$commit" -o bin/fusenfs ./cmd/fusenfs
go -C deploy/image run -buildvcs=false . -tag localhost/fusenfs:released -user 65532:65532 -o ../../image.tar ../../bin/fusenfs
echo $commit >commit
