package server

import "testing"

// BenchmarkCompound shows what one small call allocates, at both ends.
func BenchmarkCompound(b *testing.B) {
	p := start(b).connect("a")
	b.ReportAllocs()
	for b.Loop() {
		p.must(root)
	}
}
