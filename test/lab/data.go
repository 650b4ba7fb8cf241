package lab

import (
	"bytes"
	"math/rand/v2"
	"os"
	"testing"
)

// Data returns size bytes that depend only on seed.
func Data(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data) // it never fails
	return data
}

// ExpectData fails the test unless got is want, and says where they part.
func ExpectData(t testing.TB, what string, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	t.Errorf("%s: got %d bytes, want %d; from offset %d, got %q, want %q", what, len(got), len(want),
		at, got[at:min(at+16, len(got))], want[at:min(at+16, len(want))])
}

var readFile = NewFunc(os.ReadFile)

// ExpectFile fails the test unless u, opening path afresh, reads want.
func (u User) ExpectFile(t testing.TB, path string, want []byte) {
	t.Helper()
	ExpectData(t, path, readFile.Run(t, u, path), want)
}

// ExpectAt fails the test unless the file holds want at offset.
func (f File) ExpectAt(t testing.TB, want []byte, offset int64) {
	t.Helper()
	got, err := f.ReadAt(len(want), offset)
	Check(t, err)
	ExpectData(t, "read", got, want)
}
