package model

import (
	"slices"
	"syscall"
)

// file is one that a call made, or may have made. A nil *file is a missing name.
type file struct {
	fileType       uint32
	ino            uint64 // zero until it is known
	maker          *Call  // nil if it was there from the start
	content        string
	uid, gid, mode *register[uint32]
	names          map[string]*register[*file] // of a directory
	calls          set[*Call]                  // that may have named or changed it, for reports
}

func newFile(fileType uint32, maker *Call, o Owner) *file {
	return &file{fileType: fileType, maker: maker, uid: newRegister(o.UID), gid: newRegister(o.GID), mode: newRegister(o.Mode)}
}

func (f *file) is(fileType uint32) bool { return f != nil && f.fileType == fileType }

func (f *file) name(name string) *register[*file] {
	if f.names == nil {
		f.names = map[string]*register[*file]{}
	}
	if f.names[name] == nil {
		f.names[name] = newRegister[*file](nil)
	}
	return f.names[name]
}

// fsGroup is like the kubelet's walk, which reaches each file at some instant of its span.
type fsGroup struct {
	span
	gid   uint32
	maybe bool
}

func (f *file) groupMode(mode uint32) uint32 {
	switch f.fileType {
	case syscall.S_IFDIR:
		return mode | 0o2770
	case syscall.S_IFREG:
		return mode | 0o660
	}
	return mode
}

// owners holds the values that each field may have.
type owners struct{ uid, gid, mode set[uint32] }

func (o owners) has(owner Owner) bool {
	return o.uid.has(owner.UID) && o.gid.has(owner.GID) && o.mode.has(owner.Mode)
}

// decide reports whether some of the owners pass a test, and whether some fail it.
func (o owners) decide(test func(Owner) bool) (passes, fails bool) {
	for _, uid := range o.uid {
		for _, gid := range o.gid {
			for _, mode := range o.mode {
				passed := test(Owner{uid, gid, mode})
				passes, fails = passes || passed, fails || !passed
			}
		}
	}
	return passes, fails
}

// owners returns what a file may show during a span.
func (k *checker) owners(f *file, during span, reader *Call) owners {
	return owners{
		uid:  f.uid.read(during, reader),
		gid:  k.underGroups(f, f.gid, during, reader, func(_ uint32, g fsGroup) uint32 { return g.gid }),
		mode: k.underGroups(f, f.mode, during, reader, func(mode uint32, _ fsGroup) uint32 { return f.groupMode(mode) }),
	}
}

// underGroups reads a field that an fsGroup changes.
func (k *checker) underGroups(f *file, field *register[uint32], during span, reader *Call, apply func(uint32, fsGroup) uint32) (values set[uint32]) {
	for _, w := range field.visible(during, reader) {
		written := w.span
		if w.from == longAgo && f.maker != nil {
			written = f.maker.span()
		}
		overridden := false
		for _, g := range slices.Backward(k.groups) {
			if g.from > during.to || g.to < written.from {
				continue
			}
			for _, value := range w.values {
				values.add(apply(value, g))
			}
			if overridden = !g.maybe && g.from > written.to && g.to < during.from; overridden {
				break
			}
		}
		if !overridden {
			values.add(w.values...)
		}
	}
	return values
}

// settleOwner notes what a file showed.
func (k *checker) settleOwner(f *file, during span, reader *Call) {
	could, shown := k.owners(f, during, reader), reader.Attr
	if f.ino = shown.Ino; len(could.uid) > 1 {
		f.uid.settle(during, shown.UID)
	}
	if slices.ContainsFunc(k.groups, func(g fsGroup) bool { return g.overlaps(during) }) {
		return
	}
	if len(could.gid) > 1 {
		f.gid.settle(during, shown.GID)
	}
	if len(could.mode) > 1 {
		f.mode.settle(during, shown.Mode)
	}
}
