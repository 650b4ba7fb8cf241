package nfstest

import (
	"maps"
	"slices"
)

const blockSize = 4096

type block [blockSize]byte

var zeros = new(block)

// contents is a sparse file. A block is never changed in place, so copies share their blocks.
type contents struct {
	size   uint64
	blocks map[uint64]*block // by index; bytes past size are zero
}

func (c *contents) clone() *contents { return &contents{c.size, maps.Clone(c.blocks)} }

// blockRange returns the first block that the bytes touch, and the one after the last.
func blockRange(offset, length uint64) (first, end uint64) {
	if length == 0 {
		return 0, 0
	}
	return offset / blockSize, (offset+length-1)/blockSize + 1
}

func (c *contents) read(offset, length uint64) []byte {
	data := make([]byte, min(length, c.size-min(offset, c.size)))
	for at := uint64(0); at < uint64(len(data)); at += blockSize - (offset+at)%blockSize {
		if b := c.blocks[(offset+at)/blockSize]; b != nil {
			copy(data[at:], b[(offset+at)%blockSize:])
		}
	}
	return data
}

func (c *contents) write(offset uint64, data []byte) {
	c.allocate(offset, uint64(len(data)))
	for len(data) > 0 {
		b := *c.blocks[offset/blockSize]
		n := copy(b[offset%blockSize:], data)
		c.blocks[offset/blockSize] = &b
		offset, data = offset+uint64(n), data[n:]
	}
}

func (c *contents) allocate(offset, length uint64) {
	if c.blocks == nil {
		c.blocks = map[uint64]*block{}
	}
	for i, end := blockRange(offset, length); i < end; i++ {
		if c.size = max(c.size, offset+length); c.blocks[i] == nil {
			c.blocks[i] = zeros
		}
	}
}

// punch zeroes the bytes from offset up to end, and frees the blocks that lie wholly among them.
func (c *contents) punch(offset, end uint64) {
	for i, b := range c.blocks {
		from, to := max(offset, i*blockSize), min(end, (i+1)*blockSize)
		switch {
		case from >= to:
		case to-from == blockSize:
			delete(c.blocks, i)
		default:
			c.blocks[i] = new(*b)
			clear(c.blocks[i][from-i*blockSize : to-i*blockSize])
		}
	}
}

func (c *contents) truncate(size uint64) {
	c.punch(size, ^uint64(0))
	c.size = size
}

// seek finds the next hole or data. The end of the file counts as a hole.
func (c *contents) seek(offset uint64, hole bool) (at uint64, found bool) {
	i := offset / blockSize
	if hole {
		for c.blocks[i] != nil {
			i++
		}
		return min(max(offset, i*blockSize), c.size), offset < c.size
	}
	used := slices.Sorted(maps.Keys(c.blocks))
	next, _ := slices.BinarySearch(used, i)
	if next == len(used) {
		return 0, false
	}
	return max(offset, used[next]*blockSize), offset < c.size
}
