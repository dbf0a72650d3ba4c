package diag

import (
	"bytes"
	"math/rand/v2"
)

// Both are prime, so that neither a stale buffer nor a misplaced packet is
// likely to hold the right bytes by chance.
const (
	patternShifts = 4093
	patternPeriod = 65521
)

// A pattern is the payload of every operation of one size. Each is a window
// on the same random bytes, one byte further on than the last, so a sender
// fills no buffer and a receiver can still tell them apart.
type pattern []byte

func newPattern(size int) pattern {
	p := make(pattern, size+patternShifts)
	n, _ := rand.NewChaCha8([32]byte{}).Read(p[:min(len(p), patternPeriod)])
	for n < len(p) {
		n += copy(p[n:], p[:n])
	}
	return p
}

func patternOffset(seq uint64) uint64 { return seq % patternShifts }

func (p pattern) payload(seq uint64) []byte { return p[patternOffset(seq):][:len(p)-patternShifts] }

// matches reports whether b is a payload, or the start of one.
func (p pattern) matches(seq uint64, b []byte) bool { return bytes.HasPrefix(p.payload(seq), b) }
