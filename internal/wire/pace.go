package wire

import (
	"math/bits"
	"time"
)

// An AckWait is how long the sender of a Data packet can wait for its ack. It
// is a power of two of microseconds, up to about 33 ms. The zero value is AckNow.
type AckWait uint8

// AckNow asks for the ack at once.
const AckNow AckWait = 0

// maxCode is the largest AckWait and the largest Demand, which share a byte.
const maxCode = 15

// AckWaitOf returns the longest wait that does not pass d.
func AckWaitOf(d time.Duration) AckWait {
	return AckWait(min(bits.Len64(uint64(max(0, d.Microseconds()))>>1), maxCode))
}

// Duration returns the wait.
func (w AckWait) Duration() time.Duration {
	if w == AckNow {
		return 0
	}
	return time.Microsecond << w
}

// A Demand is the window that the sender of a Data packet could fill with the
// bytes that wait behind it. It is a power of two of KiB, up to 16 MiB, or zero.
type Demand uint8

// DemandOf returns the least demand that covers so many bytes, or else the largest.
func DemandOf(bytes uint64) Demand {
	if bytes == 0 {
		return 0
	}
	return Demand(min(1+bits.Len64((bytes-1)/WindowUnit), maxCode))
}

// Bytes returns the window.
func (d Demand) Bytes() uint64 {
	if d == 0 {
		return 0
	}
	return WindowUnit << (d - 1)
}
