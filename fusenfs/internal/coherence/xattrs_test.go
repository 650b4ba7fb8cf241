package coherence

import (
	"testing"
	"time"
)

func TestNamesOfXattrsAreAsFreshAsAttributes(t *testing.T) {
	expire := func(*rig) { time.Sleep(3 * time.Second) }
	refresh := func(r *rig) { expire(r); r.fetch() }
	for name, c := range map[string]struct {
		quiet time.Duration // before the listing
		then  func(*rig)
		known bool
	}{
		"at once":                          {0, func(*rig) {}, true},
		"after a write of ours":            {0, func(r *rig) { r.write(1); r.Changed(); r.fetch() }, true},
		"once the attributes have expired": {time.Minute, expire, false},
		"with the same change attribute":   {time.Minute, refresh, true},
		"with one that had not settled":    {0, refresh, false},
		"after another node's change":      {time.Minute, func(r *rig) { r.write(1); r.fetch() }, false},
		"after one that ours has hidden":   {time.Minute, func(r *rig) { r.write(1); r.Changed(); refresh(r) }, false},
		"after we have set one":            {time.Minute, (*rig).XattrsChanged, false},
		"after a lock":                     {time.Minute, func(r *rig) { r.Locked() }, false},
		"from a listing that ours overtook": {time.Minute, func(r *rig) {
			sent := r.mount.Now()
			r.XattrsChanged()
			r.LearnXattrs(nil, sent)
		}, false},
		"from a listing before a change that was noticed first": {time.Minute, func(r *rig) {
			sent := r.mount.Now()
			r.write(1)
			r.fetch()
			r.LearnXattrs(nil, sent)
		}, false},
	} {
		withFile(t, func(r *rig) {
			time.Sleep(c.quiet)
			r.fetch()
			r.LearnXattrs([]string{"colour"}, r.mount.Now())
			c.then(r)
			if _, known := r.Xattrs(); known != c.known {
				t.Errorf("%s, the names are known: %v", name, known)
			}
		})
	}
}
