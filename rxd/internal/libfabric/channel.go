// Package libfabric carries rxd's operations in the wire format of libfabric's
// "udp;ofi_rxd" provider, as docs/libfabric-wire.md describes.
//
// Each direction of a session is one run of numbered packets, acknowledged
// cumulatively, in which transfers never interleave. The sender keeps no copy
// of a packet: it builds it again from the operation. The receiver keeps early
// packets and acts on all of them in order, so an operation that must wait
// holds up those behind it.
//
// A session is "extended" if both sides offered the extension in package
// fiwire, and otherwise "plain". A plain peer is taken to be libfabric, which
// discards early packets, never forgets a session, and crashes on a packet that
// carries an id it did not choose.
package libfabric

import (
	"fmt"
	"net/netip"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// These reasons for dropping a packet add to those in package channel.
const (
	dropStaleOpening = "stale_opening"
	dropBeyondWindow = "beyond_window"
	dropStrayReply   = "stray_reply"
	dropBadAck       = "ack_beyond_sent"
)

// An endpoint implements channel.Channel.
type endpoint struct {
	channel.Config
	local  netip.AddrPort
	window int // offered to extended peers

	conns  container.Map[netip.AddrPort, *conn]
	latest *conn // the last one that a packet was for
	past   container.Recent[netip.AddrPort, endedSession]
	timers channel.Timers[conn] // it holds every session, in an order that a simulation's seed decides

	active  container.Ring[*conn] // those for the next Transmit to visit
	due     clock.Instant         // when the first of them has work
	now     clock.Instant
	evictAt clock.Instant // when idle sessions may next be looked for
	closing bool

	borrowed  int // bytes charged beyond their session's Share
	earlyKept int // packets, over all sessions

	replies container.Pool[reply]
	bytes   container.Bytes
	train   train

	// Scratch space, so that nothing is allocated for a packet.
	in, kept fiwire.Packet
	op       wire.Op
	spans    [fiwire.MaxTargets]wire.Span
	bitmap   [maxWindow / 8]byte
	trailer  [fiwire.ReportLen + maxWindow/8]byte
}

// New returns a channel that speaks libfabric's wire format. Its link must
// allow fragmentation, as the format has one packet size for every path.
func New(cfg channel.Config) (channel.Channel, error) {
	info := cfg.Link.Info()
	if info.MaxDatagram < fiwire.MaxPacket {
		return nil, fmt.Errorf("the Libfabric wire needs datagrams of %d bytes, and link %s carries at most %d",
			fiwire.MaxPacket, info.Name, info.MaxDatagram)
	}
	return &endpoint{
		Config: cfg,
		local:  info.LocalAddr,
		window: min(max(info.RecvBuffer/fiwire.MaxPacket/2, initialWindow), maxWindow),
		past:   container.Recent[netip.AddrPort, endedSession]{Limit: minEndedSessions},
		due:    clock.Never,
		now:    1,
		train:  train{link: cfg.Link, total: &cfg.Stats.Traffic},
	}, nil
}

func (e *endpoint) Dial(to channel.Address, h channel.Handler) channel.Conn {
	c := e.newConn(to.AddrPort)
	c.h, c.dialed = h, true
	return c
}

func (e *endpoint) Receive(now clock.Instant, p *udpx.Packet) {
	e.now = now
	b := p.Data
	for p.Segment > 0 && len(b) > p.Segment {
		e.receive(&p.Route, b[:p.Segment])
		b = b[p.Segment:]
	}
	e.receive(&p.Route, b)
	e.in.Payload = nil
}

func (e *endpoint) receive(from *udpx.Route, b []byte) {
	e.Stats.PacketsReceived++
	e.Stats.BytesReceived += uint64(len(b))
	if len(b) > 0 && b[0] != fiwire.Version {
		e.receiveForeign(from, b)
		return
	}
	p := &e.in
	if p.Parse(b) != nil || p.Check(len(b)) != nil {
		e.Stats.Drop(channel.DropMalformed)
		return
	}
	c := e.find(from.Peer)
	if p.Type == fiwire.TypeRTS {
		e.receiveRTS(c, from, p)
		return
	}
	id := p.Peer
	if p.Type == fiwire.TypeCTS {
		id = uint32(p.RTSAddr)
	} else if c == nil && p.Type.Sequenced() {
		c = e.revive(from, id)
	}
	if c == nil || c.id != id {
		e.Stats.Drop(channel.DropUnknownSession)
		return
	}
	c.traffic.PacketsReceived++
	c.traffic.BytesReceived += uint64(len(b))
	c.activate()
	switch p.Type {
	case fiwire.TypeCTS:
		c.receiveCTS(from, p)
	case fiwire.TypeAck:
		c.receiveAck(p)
	default:
		c.receiveSequenced(p, b)
	}
}

// find returns the session with a peer, or nil. libfabric goes by the id alone
// and answers to the name in the RTS; going by the datagram's origin instead
// means that nobody can aim our packets at a third party by naming it.
func (e *endpoint) find(peer netip.AddrPort) *conn {
	if e.latest == nil || e.latest.route.Peer != peer {
		e.latest = e.conns.Get(peer)
	}
	return e.latest
}

func (e *endpoint) Transmit(now clock.Instant, parking bool) bool {
	e.beginRun(now)
	e.due = clock.Never
	for range e.active.Len() {
		c := *e.active.At(0)
		e.active.Pop()
		c.active = false
		c.transmit(parking)
	}
	committed := e.train.committed
	e.train.committed = false
	return committed
}

func (e *endpoint) Flushed(clock.Instant) {}

// Failed treats a refused train as lost, and keeps the cause for the error that
// ends the session if it comes to that.
func (e *endpoint) Failed(f udpx.Failure) {
	e.Stats.Drop(channel.DropSendFailed)
	if c := e.find(f.Route.Peer); c != nil {
		c.sendErr, c.mtu = f.Err, 0
	}
}

func (e *endpoint) Deadline() clock.Instant {
	return min(e.due, e.timers.First())
}

func (e *endpoint) Shutdown() {
	e.closing = true
	for _, c := range e.timers.Values() {
		c.activate()
	}
}

func (e *endpoint) Close(now clock.Instant, err error) {
	e.now, e.closing = now, true
	for e.timers.Len() > 0 {
		_, c := e.timers.Min()
		c.leave(fiwire.Closed, err)
	}
}
