package wire

import (
	"iter"
	"math/bits"

	"fusenfs.io/csi/fusenfs/rpc/xdr"
)

// Bitmap is a set of attributes. Decoding drops those from 96 up.
type Bitmap [3]uint32

const maxBitmapWords = 32

// BitmapOf returns the set of attrs.
func BitmapOf(attrs ...Attr) (b Bitmap) {
	for _, attr := range attrs {
		b.Set(attr)
	}
	return b
}

// Set adds attr.
func (b *Bitmap) Set(attr Attr) { b[attr/32] |= 1 << (attr % 32) }

// Has says whether attr is in the set.
func (b Bitmap) Has(attr Attr) bool { return b[attr/32]&(1<<(attr%32)) != 0 }

// Empty says whether the set has no member.
func (b Bitmap) Empty() bool { return b == Bitmap{} }

// And returns the intersection.
func (b Bitmap) And(o Bitmap) Bitmap { return Bitmap{b[0] & o[0], b[1] & o[1], b[2] & o[2]} }

// Or returns the union.
func (b Bitmap) Or(o Bitmap) Bitmap { return Bitmap{b[0] | o[0], b[1] | o[1], b[2] | o[2]} }

// Without returns the difference.
func (b Bitmap) Without(o Bitmap) Bitmap { return b.And(Bitmap{^o[0], ^o[1], ^o[2]}) }

// All yields the members in rising order.
func (b Bitmap) All() iter.Seq[Attr] {
	return func(yield func(Attr) bool) {
		for i, word := range b {
			for ; word != 0; word &= word - 1 {
				if !yield(Attr(32*i + bits.TrailingZeros32(word))) {
					return
				}
			}
		}
	}
}

func (c Codec) bitmap(b *Bitmap) {
	if c.Decoding() {
		decodeBitmap(c.in, b)
		return
	}
	words := b[:]
	for len(words) > 0 && words[len(words)-1] == 0 {
		words = words[:len(words)-1]
	}
	c.out.Uint32(uint32(len(words)))
	for _, word := range words {
		c.out.Uint32(word)
	}
}

func decodeBitmap(d *xdr.Decoder, b *Bitmap) (dropped bool) {
	*b = Bitmap{}
	for i := range d.Count(maxBitmapWords, 4) {
		if word := d.Uint32(); i < len(b) {
			b[i] = word
		} else if word != 0 {
			dropped = true
		}
	}
	return dropped
}
