ifndef VERSION
VERSION := $(or $(shell deploy/release/version.sh),$(error git cannot tell this checkout's version: set VERSION))
endif
GO_LDFLAGS := -s -w -X main.version=$(VERSION)
CACHE := /var/cache/fusenfs
GOLANGCI_LINT ?= golangci-lint
ACTIONLINT ?= actionlint
# Tests start NFS servers in private namespaces, which takes root.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env --set-home env "PATH=$$PATH")

export CGO_ENABLED := 0
export GOFLAGS += -trimpath

.PHONY: build setup released test test-long lint clean

build:
	go build -ldflags '$(GO_LDFLAGS)' -o bin/fusenfs ./cmd/fusenfs

# Tests have no network, so all that they need is fetched here.
setup:
	mkdir -p bin
	$(AS_ROOT) test/lab/setup.sh
	$(AS_ROOT) test/lab/guest/build.sh $(CACHE)/guest
	$(AS_ROOT) go mod download

# The last release's source, program and image, for tests of upgrades.
released:
	$(AS_ROOT) test/lab/released.sh $(CACHE)/released

# Without git's history there is no last release. Its tests are then skipped, or fail under CI=true.
# Many tests wait for leases, so more packages run at once than two cores would choose. The longest start first.
test: setup
	-$(MAKE) released
	$(AS_ROOT) go test -count=1 -timeout 20m -p 3 ./test/posix ./test/restart ./test/sanity ./...

# A new seed each time. A failure prints the flags that repeat it.
test-long: setup test-machine test-release
	$(AS_ROOT) go test -count=1 -timeout 0 -v ./test/property -rapid.seed=0 -rapid.checks=500 -rapid.steps=300
	$(AS_ROOT) go test -count=1 -timeout 0 -v ./test/property -run /knfsd -long -rapid.seed=0
	$(AS_ROOT) go test -count=1 -timeout 0 -v ./test/posix -run TestConcurrent -concurrent.scale=100 -concurrent.seed=$$(date +%s)
	$(AS_ROOT) go test -count=1 -timeout 0 ./test/posix -run /knfsd -knfsd.newer
	$(AS_ROOT) go test -count=1 -timeout 0 -v ./test/owners -owners.scale=20
	$(AS_ROOT) go test -count=1 -timeout 0 -v ./test/restart -long -kills=100 -recalls=140
	$(AS_ROOT) go test -count=1 -timeout 0 -v ./test/kerberos -long -kills=100
	$(AS_ROOT) go test -count=1 -timeout 0 ./test/posix ./test/client ./test/profiles ./test/children ./test/faults ./test/sanity ./test/bench \
		./fusenfs/doctor ./fusenfs/tree -long
	go test -count=1 -timeout 0 ./fusenfs/internal/fs -run 'Delegations|Recall' -sim.seeds=500 -sim.seed=$$(date +%s)
	go test -count=1 -timeout 0 ./fusenfs/nfs/nfs4 -short -run EveryCallEnds -seeds=5000
	go test -count=1 -timeout 0 ./fusenfs/internal/fs -run ThreeNodes -sim.calls=1000000 -sim.seed=$$(date +%s)
	$(AS_ROOT) go test -count=1 -timeout 0 ./test/model -model.seeds=20 -model.seed=$$(date +%s)

# The cache is the checkout's own: it holds absolute paths, so a shared one replays findings for files that are gone.
lint:
	GOLANGCI_LINT_CACHE='$(CURDIR)/bin/lint-cache' $(GOLANGCI_LINT) run --build-tags e2e,bench,manual,release
	git grep -lIE '^#!.*sh$$' | xargs shellcheck --external-sources --source-path=SCRIPTDIR
	$(ACTIONLINT)

clean:
	rm -rf bin dist

-include charts/*.mk deploy/*/*.mk test/*/*.mk
