//go:build bench

package bench

import (
	"bytes"
	"cmp"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"
	"time"

	"fusenfs.io/csi/test/lab"
)

// The links and the clients that the ratios refer to.
const (
	loopback, delayed = "loopback", "2 ms"

	v41, v3    = "fusenfs v4.1", "fusenfs v3"
	native     = "fusenfs v4.1, native"
	wireLimit  = "libnfs, no FUSE"
	fuseLimit  = "go-fuse, no NFS"
	otherName  = "other mount"
	builtin    = "fusenfs serve"
	builtinTLS = "fusenfs serve, mutual TLS"
)

// sharesOn returns a maker of shares in the export at directory, which is served as exportPath.
func sharesOn(t *testing.T, directory, exportPath string, owner int) func(lab.Endpoint) share {
	t.Helper()
	big := filepath.Join(directory, bigFile)
	lab.Check(t, os.WriteFile(big, bytes.Repeat(lab.Data(1, mib), bigMiB), 0o666))
	lab.Check(t, os.Chmod(big, 0o666))
	lab.Run(t, "sync", "--file-system", big)
	return func(server lab.Endpoint) share {
		local, err := os.MkdirTemp(directory, "")
		lab.Check(t, err)
		lab.Check(t, os.Chmod(local, 0o777))
		lab.Check(t, os.Chown(local, owner, owner))
		lab.Check(t, os.Link(big, filepath.Join(local, bigFile)))
		return share{server: server, path: path.Join(exportPath, filepath.Base(local)), local: local}
	}
}

func TestMeasureSpeed(t *testing.T) {
	ns, ganesha := lab.NewNamespace(t), lab.StartGanesha(t, lab.GaneshaConfig{})
	proxy := lab.StartProxy(t, ganesha.Endpoint)
	proxy.SetDelay(2 * time.Millisecond)
	onGanesha := sharesOn(t, ganesha.Path(lab.NoSquash), lab.NoSquash, 0)
	plain := lab.StartBuiltin(t, lab.BuiltinConfig{})
	onPlain := sharesOn(t, plain.Dir, "/", lab.BuiltinUID)
	secure, tlsOptions := startSecureBuiltin(t)
	onSecure := sharesOn(t, secure.Dir, "/", lab.BuiltinUID)
	inputs := newFixtures(t, ns)

	clients := func(link string) []client {
		server := map[string]lab.Endpoint{loopback: ganesha.Endpoint, delayed: proxy.Endpoint}[link]
		newShare := func() share { return onGanesha(server) }
		all := []client{
			wireLimitClient(t, newShare),
			fusenfsClient(v41, ".", newShare(), "vers=4.1"),
			fusenfsClient(v3, ".", newShare(), "vers=3"),
			fusenfsClient(native, "untar|ls|stat|chown|rm", newShare(), "vers=4.1,ownership=native"),
			goClient(ns, newShare),
		}
		if command := os.Getenv("OTHER"); command != "" {
			covers := "write|read|random"
			if link == loopback {
				covers += "|untar|ls|stat|rm"
			}
			all = append(all, otherClient(ns, newShare(), covers, command))
		}
		if link == loopback {
			all = append(all,
				fuseLimitClient(ns, newShare()),
				fusenfsClient(builtin, ".", onPlain(plain.Endpoint), "vers=4.1"),
				fusenfsClient(builtinTLS, "write|read|random|untar|ls|stat|rm", onSecure(secure.Endpoint), "vers=4.1,"+tlsOptions))
		}
		return all
	}

	rounds, err := strconv.Atoi(cmp.Or(os.Getenv("ROUNDS"), "3"))
	lab.Check(t, err)
	results := results{}
	for round := range rounds {
		for _, link := range []string{loopback, delayed} {
			for _, c := range clients(link) {
				t.Run(path.Join(strconv.Itoa(round), link, c.name), func(t *testing.T) { results.measure(t, link, c, inputs) })
			}
		}
	}
	publish(t, "speed.md", results.tables())
	publish(t, "performance.svg", results.chart())
}

func (r results) measure(t *testing.T, link string, c client, inputs fixtures) {
	t.Helper()
	only, covers := regexp.MustCompile(os.Getenv("ONLY")), regexp.MustCompile(c.covers)
	var m *mounted
	for _, w := range workloads() {
		if !only.MatchString(link+"/"+c.name+"/"+w.name) || !covers.MatchString(w.name) || c.mount == nil && w.job == nil {
			continue
		}
		if m == nil && c.mount != nil {
			m = c.mount(t)
			defer m.unmount()
		}
		for range max(repeats[w.name], 1) {
			value := c.runOnce(t, w, m, inputs)
			t.Logf("%s: %s %s", w.name, figure(value), w.unit)
			r.add(cell{link, c.name, w.name}, value)
		}
	}
}

func (c client) runOnce(t *testing.T, w workload, m *mounted, inputs fixtures) float64 {
	t.Helper()
	switch {
	case m == nil:
		w.job.warmMemory(t)
		return c.library(t, *w.job)
	case w.job != nil:
		return m.data(t, *w.job)
	}
	return w.run(t, m, inputs)
}
