package frame

import (
	"encoding/binary"
	"math/bits"
)

// blockLen is how many bytes sumBlocks takes at a time.
const blockLen = 64

// sum returns the one's complement sum of b's big-endian 16-bit words. b is
// shorter than 128 KiB.
//
// The sum does not depend on byte order or word size (RFC 1071, section 2), so
// it is taken over wide little-endian words and converted at the end.
func sum(b []byte) uint32 {
	le := binary.LittleEndian
	var s uint64
	if whole := len(b) &^ (blockLen - 1); whole > 0 {
		s, b = sumBlocks(b[:whole]), b[whole:]
		s = s>>32 + s&0xffffffff // leaves room for the rest without carries
	}
	for ; len(b) >= 8; b = b[8:] {
		s += uint64(le.Uint32(b)) + uint64(le.Uint32(b[4:]))
	}
	for ; len(b) >= 2; b = b[2:] {
		s += uint64(le.Uint16(b))
	}
	if len(b) == 1 {
		s += uint64(b[0])
	}
	return uint32(bits.ReverseBytes16(fold(uint32(s>>16 + s&0xffff))))
}

// sumBlocksScalar returns a sum of whole blocks that is congruent, modulo
// 0xffff, to that of their little-endian 16-bit words.
func sumBlocksScalar(b []byte) uint64 {
	le := binary.LittleEndian
	var s, c uint64
	for ; len(b) >= blockLen; b = b[blockLen:] {
		// Settling the carry in each round lets the compiler keep it in the flags.
		s, c = bits.Add64(s, le.Uint64(b), 0)
		s, c = bits.Add64(s, le.Uint64(b[8:]), c)
		s, c = bits.Add64(s, le.Uint64(b[16:]), c)
		s, c = bits.Add64(s, le.Uint64(b[24:]), c)
		s, c = bits.Add64(s, le.Uint64(b[32:]), c)
		s, c = bits.Add64(s, le.Uint64(b[40:]), c)
		s, c = bits.Add64(s, le.Uint64(b[48:]), c)
		s, c = bits.Add64(s, le.Uint64(b[56:]), c)
		s, _ = bits.Add64(s, 0, c)
	}
	return s
}

// fold reduces a sum to 16 bits with end-around carry.
func fold(s uint32) uint16 {
	s = s>>16 + s&0xffff
	return uint16(s>>16 + s)
}
