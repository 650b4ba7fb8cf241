package posix_test

import (
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"fusenfs.io/csi/test/lab"
)

type span struct {
	FD, Mode       int
	Offset, Length int64
}

var (
	fallocate = lab.NewFunc(func(s span) (lab.None, error) {
		return lab.None{}, unix.Fallocate(s.FD, uint32(s.Mode), s.Offset, s.Length)
	})
	seek = lab.NewFunc(func(s span) (int64, error) { return unix.Seek(s.FD, s.Offset, s.Mode) })
)

const mib = 1 << 20

func TestFallocate(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		p := v.mount().Process(t)
		f := p.Open(t, "file", os.O_RDWR|os.O_CREATE)
		want := lab.Data(1, mib)
		lab.Check(t, f.Write(want))
		_, allocated := fallocate.Call(p, span{FD: f.FD, Offset: mib / 2, Length: mib})
		_, punched := fallocate.Call(p, span{f.FD, unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE, 1000, 70000})
		_, collapsed := fallocate.Call(p, span{f.FD, unix.FALLOC_FL_COLLAPSE_RANGE, 0, 4096})
		lab.ExpectError(t, "collapsing a range", collapsed, unix.EOPNOTSUPP)
		if v.sparse {
			lab.Check(t, allocated)
			lab.Check(t, punched)
			clear(want[1000:71000])
			want = append(want, make([]byte, mib/2)...)
		} else {
			lab.ExpectError(t, "allocating", allocated, unix.EOPNOTSUPP)
			lab.ExpectError(t, "punching a hole", punched, unix.EOPNOTSUPP)
		}
		f.ExpectAt(t, want, 0)
		lab.Check(t, f.Close())
		v.mount().ExpectFile(t, "file", want)
	})
}

func TestSeekHole(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		p := v.mount().Process(t)
		f := p.Open(t, "file", os.O_RDWR|os.O_CREATE)
		lab.Check(t, f.WriteAt(lab.Data(1, mib), 0))
		lab.Check(t, f.WriteAt(lab.Data(2, 4096), 8*mib)) // still buffered, and yet no hole
		hole, data := int64(mib), int64(8*mib)
		if !v.sparse {
			hole, data = 8*mib+4096, 4*mib // the whole file counts as data
		}
		for s, want := range map[span]int64{
			{FD: f.FD, Mode: unix.SEEK_HOLE}:                  hole,
			{FD: f.FD, Mode: unix.SEEK_DATA, Offset: 4 * mib}: data,
			{FD: f.FD, Mode: unix.SEEK_HOLE, Offset: 8 * mib}: 8*mib + 4096,
		} {
			if got, err := seek.Call(p, s); got != want || err != nil {
				t.Errorf("lseek %+v = %d, %v; want %d", s, got, err, want)
			}
		}
		_, err := seek.Call(p, span{FD: f.FD, Mode: unix.SEEK_DATA, Offset: 9 * mib})
		lab.ExpectError(t, "seeking past the end", err, unix.ENXIO)
	})
}

type copying struct {
	From, To             int
	FromOffset, ToOffset int64
	Length               int
}

var copyRange = lab.NewFunc(func(c copying) (copied int, err error) {
	for copied < c.Length {
		n, err := unix.CopyFileRange(c.From, &c.FromOffset, c.To, &c.ToOffset, c.Length-copied, 0)
		if n <= 0 {
			return copied, err
		}
		copied += n
	}
	return copied, nil
})

// Where the server cannot copy, the kernel does, so this works everywhere.
func TestCopyFileRange(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		p := v.mount().Process(t)
		from, to := p.Open(t, "from", os.O_RDWR|os.O_CREATE), p.Open(t, "to", os.O_RDWR|os.O_CREATE)
		source, old := lab.Data(1, 2*mib), lab.Data(2, 9000)
		lab.Check(t, from.Write(source))
		lab.Check(t, to.Write(old))
		copied, err := copyRange.Call(p, copying{from.FD, to.FD, 100, 5000, 3 * mib})
		if err != nil || copied != 2*mib-100 {
			t.Fatalf("copied %d bytes, want all up to the end: %v", copied, err)
		}
		want := slices.Concat(old[:5000], source[100:])
		to.ExpectAt(t, want, 0)
		lab.Check(t, to.Close())
		v.mount().ExpectFile(t, "to", want)
	})
}

func TestXattrs(t *testing.T) {
	onEachServer(t, func(t *testing.T, v volume) {
		const unsupported = "Operation not supported"
		m := v.mount()
		m.Sh(t, "echo text >file; cp -a file copy; ls -l")
		m.ExpectFailure(t, "setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 file", unsupported)
		if !v.xattrs {
			m.ExpectFailure(t, "setfattr -n user.colour -v blue file", unsupported)
			return
		}
		m.Sh(t, "setfattr -n user.colour -v blue file; setfattr -n user.empty file; setfattr -n user.gone -v 1 file")
		m.Sh(t, "setfattr -x user.gone file")
		m.ExpectFailure(t, "getfattr -n user.gone file", "No such attribute")
		m.As(1000, 1000).ExpectFailure(t, "setfattr -n user.colour -v red file", denied)
		v.mount().Expect(t, "getfattr --dump file", "# file: file\nuser.colour=\"blue\"\nuser.empty=\"\"")

		m.Expect(t, "cp -a file second; getfattr --dump second", "# file: second\nuser.colour=\"blue\"\nuser.empty=\"\"")
		m.Expect(t, "getfattr copy", "")
		v.mount().Sh(t, "setfattr -n user.shape -v round copy")
		m.Expect(t, "getfattr --dump copy", "# file: copy\nuser.shape=\"round\"")
	})
}
