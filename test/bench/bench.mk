# ROUNDS: rounds of each measurement. ONLY: a pattern of "link/client/workload".
# OTHER: a command that mounts $SERVER:$EXPORT on $DIR, to compare with.
BENCH ?= .
export ROUNDS ONLY OTHER

.PHONY: bench
bench: setup released
	$(AS_ROOT) test/lab/setup.sh curl gcc git libc6-dev libnfs-dev openssl python3
	[ -x /usr/bin/npm ] || $(AS_ROOT) test/lab/setup.sh npm
	$(AS_ROOT) go test -tags bench -count=1 -timeout 2h -v -run '^TestMeasure($(BENCH))' ./test/bench
