package native

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/congestion"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
	"github.com/udpfab/udpfab/rxd/internal/native/routes"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// A path is one way to the peer. Acks return on the path that they report on.
type path struct {
	conn        *conn
	id          uint8
	route       udpx.Route
	lostSource  *netip.Addr // the route's own address, while the link refuses that
	up          bool        // proved, and not found dead since
	ping        bool        // the next packet must draw an ack
	ownTries    uint8       // see returnAt
	lostInARow  uint16      // packets, since one with data was acked
	proof       *proof
	silentSince clock.Instant // the first probe timeout in a row
	search      routes.Search
	triedOwnAt  clock.Instant   // when it last challenged the link's own port, or left it
	tooBig      *udpx.ICMPError // the latest such

	sent  recovery.Tracker[sentRanges]
	waits ackWaits
	acks  recovery.Acks
	cc    congestion.Controller
	mtu   mtuState

	peerWindow unit.Bytes    // from the latest ack
	resumeAt   clock.Instant // when time alone will allow more; zero: it will not
	bytesSent  uint64
}

type (
	sentRecord  = recovery.Record[sentRanges]
	sentPackets = recovery.Packets[sentRanges]
)

// maxPeerWindow is above any congestion window, and keeps products with it in range.
const maxPeerWindow = 1 << 30

func newPath(c *conn, id uint8, route udpx.Route) *path {
	p := &path{conn: c, id: id, mtu: mtuState{size: wire.BaseMTU}}
	p.setRoute(route)
	p.cc.Reset()
	return p
}

func (p *path) setPeerWindow(bytes uint64) { p.peerWindow = unit.Bytes(min(bytes, maxPeerWindow)) }

// ecn returns the ECN field for large packets. They may ask a router for a mark
// in place of a drop only if we would hear of the mark, and believe it.
func (p *path) ecn() udpx.ECN {
	if c := p.conn; c.peerECN && p.cc.UsesECN(c.ch.now) {
		return udpx.ECT0
	}
	return udpx.NotECT
}

func (p *path) conditions() congestion.Conditions {
	s := &p.conn.paths
	return congestion.Conditions{
		RTT: &p.sent.RTT, MTU: p.mtu.size, InFlight: p.sent.InFlight, Next: p.sent.Next,
		Siblings: s.sharers() - 1, StreamEach: s.streamEach,
	}
}

// hasWork reports whether the path needs a visit even if the streams have
// nothing: to send an ack, a ping or a challenge, or to set its loss timer.
func (p *path) hasWork(now clock.Instant) bool {
	return p.acks.IsDue(now) || p.ping || p.proof != nil || p.sent.LossCheckAt != 0
}

// onSendFailure takes a train of the session that the link has refused.
func (p *path) onSendFailure(f udpx.Failure) {
	switch ch := p.conn.ch; {
	case p.route.Rail != f.Route.Rail:
	case errors.Is(f.Err, syscall.EMSGSIZE):
		p.mtu.startFrom(max(wire.MinMTU, min(p.mtu.size, wire.BaseMTU, ch.Link.MaxPayload(p.route))))
	case p.route.Local.IsValid() && f.Route.Local == p.route.Local && len(ch.info.Rails) < 2 && meansSourceIsGone(f.Err):
		// The host then chooses another address, and the peer follows us there.
		p.lostSource, p.route.Local = new(p.route.Local), netip.Addr{}
	}
}

// meansSourceIsGone knows the answers to a source address that the host no longer has.
func meansSourceIsGone(err error) bool {
	return errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.ENETUNREACH)
}

// retryLostSource follows a silence. The address may be back, and the only one
// that the peer's firewall lets in.
func (p *path) retryLostSource() {
	if p.lostSource != nil && p.sent.Timeouts%2 == 0 {
		p.route.Local, p.lostSource = *p.lostSource, nil
	}
}

func (p *path) probeAt() clock.Instant { return p.sent.ProbeAt(p.conn.ch.maxBackoff(), p.isPatient()) }

func (p *path) stats(now clock.Instant) channel.PathStats {
	p.cc.Decay(now, p.conditions())
	return channel.PathStats{
		Rail: int(p.route.Rail), Remote: p.route.Peer, Up: p.up, LocalPort: p.route.Port,
		RTT: p.sent.RTT.Smoothed, MinRTT: p.sent.RTT.Min,
		Window: int(p.cc.Window()), InFlight: int(p.sent.InFlight), Mode: p.cc.Mode(now).String(),
		MaxPayload: p.mtu.size, BytesSent: p.bytesSent, Fallback: p.describeFallback(),
	}
}
