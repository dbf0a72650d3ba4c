package handshake

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// An Exchange is either side of a TLS handshake, which follows a Hello that has proved
// its address. It passes bytes between the network and crypto/tls, which it runs off the
// poll. Inside TLS, the two sides send the parameters that a Hello and a Welcome would carry.
//
// The caller sets the exported fields, and then gives it to TLS.Dial or TLS.Accept.
type Exchange struct {
	Handshake *tlsauth.Handshake
	Peer      channel.Address // as the session will know it
	Route     udpx.Route
	Header    wire.Header // of our packets; Session is zero until the peer's id is known
	// OnStep runs in the poll whenever TLS has had its say, and when the exchange fails.
	OnStep func(*tlsauth.Progress)

	all    *TLS
	buffer tlsBuffer

	startedAt, advancedAt clock.Instant

	dialled bool
	working bool // a job is running off the poll
	done    bool // TLS takes no more bytes
	settled bool // it has failed or answered, and lasts only until the peer has its last byte
	closed  bool
}

// Answered reports whether the responder has taken the Hello. x may be nil.
func (x *Exchange) Answered() bool { return x != nil && x.Header.Session != 0 }

// Closed reports whether the handshake has ended.
func (x *Exchange) Closed() bool { return x.closed }

// IsUnderWay reports whether a timeout would be the handshake's and not the network's. x may be nil.
func (x *Exchange) IsUnderWay() bool { return x != nil && (x.Answered() || x.working) }

// Retry follows a silence. Only an initiator has a timer, which is that of its Hello.
func (x *Exchange) Retry(route udpx.Route) {
	x.Route = route
	if x.Answered() || x.buffer.sent > 0 {
		x.buffer.rewind()
		x.buffer.asksAgain = true
		x.Send()
	}
}

// Receive takes a fragment from the side with an id, and reports whether the exchange has
// advanced. Unless drop is empty, it is the key of Stats.Drops for a packet that was not taken.
func (x *Exchange) Receive(now clock.Instant, peerID uint64, f *wire.Fragment) (advanced bool, drop string) {
	if x.closed || x.Answered() && peerID != x.Header.Session {
		return false, channel.DropDuplicate
	}
	x.Header.Session = peerID
	advanced, drop = x.buffer.receive(f)
	if advanced {
		x.advancedAt = now
	}
	if f.Again {
		x.Send() // A callback may hold up the next step for long.
	}
	x.visitSoon()
	x.closeIfDelivered()
	return advanced, drop
}

// visit gives TLS the bytes that have arrived, if it is waiting for them. Their
// ack then leaves with what TLS has to say, and otherwise now.
func (x *Exchange) visit() {
	switch s := &x.buffer; {
	case x.working || x.closed:
	case !x.done && s.arrived.Base > s.taken:
		x.step(slices.Clone(s.in[s.taken:s.arrived.Base]))
		s.taken = s.arrived.Base
	default:
		x.Send()
	}
}

func (x *Exchange) step(input []byte) {
	var p tlsauth.Progress
	x.Offload(func() { p = x.Handshake.Step(input) }, func() {
		x.done = p.Done
		x.write(p.Output)
		switch {
		case x.closed:
		case p.Failure != nil:
			x.Fail(p.Failure)
		default:
			x.OnStep(&p)
		}
	})
}

// Offload runs job off the poll, and then then, unless the exchange has closed meanwhile.
func (x *Exchange) Offload(job, then func()) {
	x.working = true
	x.all.Offload(job, func(now clock.Instant) {
		x.working, x.advancedAt = false, now
		if x.closed {
			x.all.forgetClosed()
			return
		}
		then()
	})
}

func (x *Exchange) write(b []byte) {
	x.visitSoon()
	x.buffer.out = append(x.buffer.out, b...)
	if len(x.buffer.out) > wire.MaxTLSBytes {
		x.Close()
		x.Fail(tlsauth.Fail(tlsauth.Other, "this endpoint's certificates take more than the %d KiB of a handshake", wire.MaxTLSBytes>>10))
	}
}

// Answer sends the responder's message.
func (x *Exchange) Answer(message []byte) {
	x.settled = true
	x.write(x.Handshake.Answer(message))
}

// Fail reports a failure to OnStep. What has been written, such as an alert, is still sent.
func (x *Exchange) Fail(f *tlsauth.Failure) {
	x.settled = true
	x.OnStep(&tlsauth.Progress{Done: true, Failure: f})
	x.closeIfDelivered()
}

// TimeOut ends a handshake that has taken too long.
func (x *Exchange) TimeOut(now clock.Instant) {
	x.Close()
	if x.settled {
		return
	}
	f := tlsauth.Fail(tlsauth.TimedOut, "the TLS handshake did not finish in %v", now.Sub(x.startedAt).Round(time.Millisecond))
	if x.working {
		f.Text += "; a callback of Config.TLS has not returned"
	}
	x.Fail(f)
}

func (x *Exchange) closeIfDelivered() {
	if x.settled && x.buffer.acked == len(x.buffer.out) {
		x.Close()
	}
}

// Close ends the handshake, and cancels the context of its callbacks. x may be nil.
func (x *Exchange) Close() {
	if x != nil && !x.closed {
		x.closed = true
		x.Handshake.Close()
		x.all.forgetClosed()
	}
}

// visitSoon leaves the rest to the next Transmit, so that one step and one ack cover a burst.
func (x *Exchange) visitSoon() { x.all.active = append(x.all.active, x) }

// Send sends what the exchange has to say. That is one train, unless one may have vanished before.
func (x *Exchange) Send() {
	var train []byte
	for f, ok := x.buffer.next(); ok && !x.closed; f, ok = x.buffer.next() {
		train = f.AppendPacket(train, x.Header)
		if x.buffer.rewinds > 0 {
			x.all.Send(&x.Route, train, 0)
			train = train[:0]
		}
	}
	x.all.Send(&x.Route, train, 0)
}

// Keys returns the keys of the session, given the handshake's proof. They are bound
// to both ids, and through the handshake to both sides' parameters.
func (x *Exchange) Keys(proof *tlsauth.Proof) *Keys {
	initiator, responder, sendAt, recvAt := x.Header.Number, x.Header.Session, 0, wire.KeyLen
	if !x.dialled {
		initiator, responder, sendAt, recvAt = responder, initiator, recvAt, sendAt
	}
	context := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, initiator), responder)
	b, err := proof.State.ExportKeyingMaterial("EXPORTER-udpfab-rxd", context, 2*wire.KeyLen)
	if err != nil {
		panic(err) // TLS 1.3 without renegotiation can always export.
	}
	return &Keys{Send: [wire.KeyLen]byte(b[sendAt:]), Recv: [wire.KeyLen]byte(b[recvAt:])}
}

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
