package handshake

import (
	"slices"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// A tlsBuffer carries the bytes of a TLS handshake both ways, in order. It has no
// timer: the initiator notices a silence, and then both sides go back to the
// first byte that is unacked. A receiver keeps what lies beyond a gap, so each
// round needs only what all earlier ones lost.
type tlsBuffer struct {
	out         []byte
	sent, acked int
	rewinds     int

	in      []byte
	arrived container.RangeSet[uint64]
	taken   int

	owesAck, asksAgain bool
}

const (
	// tlsWindow is about the bytes with which any transport may begin.
	tlsWindow = 12 << 10
	// maxRewinds bounds what a peer can make us send by asking again.
	maxRewinds = 64
	// maxTLSGaps keeps fragments of a byte each from costing more than they carry.
	maxTLSGaps = 64
)

// write queues bytes, and reports false if the peer would refuse so many.
func (s *tlsBuffer) write(b []byte) bool {
	s.out = append(s.out, b...)
	return len(s.out) <= wire.MaxTLSBytes
}

func (s *tlsBuffer) allAcked() bool { return s.acked == len(s.out) }

// inOrder returns how many bytes have arrived before the first gap.
func (s *tlsBuffer) inOrder() int {
	if len(s.arrived) == 0 || s.arrived[0].Lo > 0 {
		return 0
	}
	return int(s.arrived[0].Hi)
}

// take returns the bytes that are newly in order.
func (s *tlsBuffer) take() []byte {
	b := slices.Clone(s.in[s.taken:s.inOrder()])
	s.taken += len(b)
	return b
}

// receive takes a fragment, and reports whether either direction has advanced.
func (s *tlsBuffer) receive(f *wire.Fragment) (advanced bool, drop string) {
	end := f.Offset + uint64(len(f.Data))
	if f.Ack > uint64(len(s.out)) || end > wire.MaxTLSBytes {
		return false, channel.DropMalformed
	}
	before := s.acked + s.inOrder()
	s.acked = max(s.acked, int(f.Ack))
	s.sent = max(s.sent, s.acked)
	if f.Again && s.rewinds < maxRewinds {
		s.rewind()
	}
	s.owesAck = s.owesAck || f.Again || len(f.Data) > 0
	if len(s.arrived) > maxTLSGaps && f.Offset > uint64(s.inOrder()) {
		drop = channel.DropNoRoom
	} else if len(f.Data) > 0 {
		s.in = append(s.in, make([]byte, max(0, int(end)-len(s.in)))...)
		copy(s.in[f.Offset:], f.Data)
		s.arrived.Add(f.Offset, end)
	}
	return s.acked+s.inOrder() > before, drop
}

func (s *tlsBuffer) rewind() {
	if s.sent > s.acked {
		s.sent = s.acked
		s.rewinds++
	}
}

// retry goes back to what is unacked, and asks the peer to do the same.
func (s *tlsBuffer) retry() {
	s.rewind()
	s.asksAgain = true
}

// next returns the next fragment to send, if there is one.
func (s *tlsBuffer) next() (f wire.Fragment, ok bool) {
	n := 0
	if s.sent-s.acked < tlsWindow {
		n = min(len(s.out)-s.sent, wire.MinMTU-wire.MaxFragmentOverhead)
	}
	f = wire.Fragment{Again: s.asksAgain, Ack: uint64(s.inOrder()), Offset: uint64(s.sent), Data: s.out[s.sent:][:n]}
	ok = n > 0 || s.owesAck || s.asksAgain
	s.sent += n
	s.owesAck, s.asksAgain = false, false
	return f, ok
}
