.PHONY: e2e

# RUN picks tests, as in: make e2e RUN=TestOrdinaryCluster/volumes/copies
e2e: released image-$(shell go env GOARCH)
	$(AS_ROOT) test/lab/k8s/setup.sh $(CACHE) packages kubernetes sidecars containerd
	go build -o dist/e2e/workload ./test/e2e/workload
	go -C deploy/image build -o ../../dist/e2e/image .
	$(AS_ROOT) go test -tags e2e -count=1 -timeout 30m -parallel 12 -v -run '$(RUN)' ./test/e2e -cache $(CACHE)
