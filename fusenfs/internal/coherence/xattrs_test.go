package coherence

import "testing"

func TestNamesOfXattrsAreKeptUntilTheyMayHaveChanged(t *testing.T) {
	overtakenBy := func(event func(*rig)) func(*rig) {
		return func(r *rig) {
			sent := r.mount.Now()
			event(r)
			r.LearnXattrs(nil, sent)
		}
	}
	lock := func(r *rig) { r.Locked() }
	for name, c := range map[string]struct {
		then  func(*rig)
		known bool
	}{
		"at once":                              {func(*rig) {}, true},
		"after a write of ours":                {func(r *rig) { r.write(1); r.Changed(); r.fetch() }, true},
		"after another node's change":          {func(r *rig) { r.write(1); r.fetch() }, false},
		"after we have set one":                {(*rig).XattrsChanged, false},
		"after a lock":                         {lock, false},
		"from a listing that a set overtook":   {overtakenBy((*rig).XattrsChanged), false},
		"from a listing that a lock overtook":  {overtakenBy(lock), false},
		"from a listing that an open overtook": {overtakenBy((*rig).ForgetXattrs), false},
	} {
		withFile(t, func(r *rig) {
			r.LearnXattrs([]string{"colour"}, r.mount.Now())
			c.then(r)
			if _, known := r.Xattrs(); known != c.known {
				t.Errorf("%s, the names are known: %v", name, known)
			}
		})
	}
}
