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
	arrived container.Coverage[uint64]
	taken   uint64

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

func (s *tlsBuffer) allAcked() bool { return s.acked == len(s.out) }

// take returns the bytes that are newly in order.
func (s *tlsBuffer) take() []byte {
	b := slices.Clone(s.in[s.taken:s.arrived.Base])
	s.taken = s.arrived.Base
	return b
}

// receive takes a fragment, and reports whether either direction has advanced.
func (s *tlsBuffer) receive(f *wire.Fragment) (advanced bool, drop string) {
	end := f.Offset + uint64(len(f.Data))
	if f.Ack > uint64(len(s.out)) || end > wire.MaxTLSBytes {
		return false, channel.DropMalformed
	}
	acked, inOrder := s.acked, s.arrived.Base
	s.acked = max(s.acked, int(f.Ack))
	s.sent = max(s.sent, s.acked)
	if f.Again && s.rewinds < maxRewinds {
		s.rewind()
	}
	s.owesAck = s.owesAck || f.Again || len(f.Data) > 0
	if len(s.arrived.Above) >= maxTLSGaps && f.Offset > inOrder {
		drop = channel.DropNoRoom
	} else if len(f.Data) > 0 {
		s.in = append(s.in, make([]byte, max(0, int(end)-len(s.in)))...)
		copy(s.in[f.Offset:], f.Data)
		s.arrived.Add(f.Offset, end)
	}
	return s.acked > acked || s.arrived.Base > inOrder, drop
}

func (s *tlsBuffer) rewind() {
	if s.sent > s.acked {
		s.sent = s.acked
		s.rewinds++
	}
}

// next returns the next fragment to send, if there is one. All but the last fill a packet of wire.MinMTU.
func (s *tlsBuffer) next() (f wire.Fragment, ok bool) {
	f = wire.Fragment{Again: s.asksAgain, Ack: s.arrived.Base, Offset: uint64(s.sent)}
	if s.sent-s.acked < tlsWindow {
		f.Data = s.out[s.sent:min(len(s.out), s.sent+wire.MinMTU-f.Overhead())]
	}
	ok = len(f.Data) > 0 || s.owesAck || s.asksAgain
	s.sent += len(f.Data)
	s.owesAck, s.asksAgain = false, false
	return f, ok
}
