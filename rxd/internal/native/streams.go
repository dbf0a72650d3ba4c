package native

import (
	"cmp"
	"errors"
	"net/netip"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// This file is a session's side of package mux, which has the streams themselves.

// DialPrivate is Dial for a private session. The caller may have others with that address. Unless parent is zero,
// it shares the streams of the session with that id at the peer, who chooses a shard for it by hint.
func (ch *Channel) DialPrivate(to channel.Address, h channel.Handler, parent uint64, hint uint8) channel.Conn {
	c := ch.dial(sessionKey{to, ch.newID()}, h)
	c.parent, c.hint = parent, hint
	return c
}

// newHelloID returns the id for a handshake that we begin, from which the peer can tell its shard.
func (c *conn) newHelloID(query uint64) uint64 {
	return c.ch.newIDLike(func(id uint64) uint64 {
		_, random := wire.PurposeOf(id)
		switch {
		case query != 0:
			return wire.WithPurpose(id, wire.ForQuery, wire.ShardOf(query))
		case c.parent != 0:
			return wire.WithPurpose(id, wire.ForMember, c.hint)
		case c.IsPrivate():
			return wire.WithPurpose(id, wire.ForPrivate, random)
		}
		return wire.WithPurpose(id, wire.ForSession, random)
	})
}

// Carry implements channel.StreamCarrier.
func (c *conn) Carry(streams *mux.Set) { c.streams = streams }

// IsPrivate reports whether the session stands beside any others with its
// address, and ends when it has had no streams for a while.
func (c *conn) IsPrivate() bool { return c.private != 0 }

// KeepOpen says whether the session must last as if it had streams.
func (c *conn) KeepOpen(on bool) {
	c.keptOpen = on
	c.Activate()
}

// Flows returns the routes on which the session's packets come to the link's own port.
func (c *conn) Flows() (flows []udpx.Route) {
	for _, p := range c.paths.all {
		if p.route.Peer.IsValid() { // A path that the peer has added has none before its proof.
			flows = append(flows, udpx.Route{Peer: p.route.Peer, Local: cmp.Or(p.route.Local, c.local), Port: p.route.Port})
		}
	}
	return append(flows, udpx.Route{Peer: c.addr.AddrPort, Local: c.local})
}

// PeerInfo is what a handshake tells of the peer's streams.
type PeerInfo struct {
	Service        wire.Service
	Engines        int    // over how many it can spread sessions
	Parent         uint64 // as given to DialPrivate
	OurID, TheirID uint64
}

// Peer is for a session that has opened.
func (c *conn) Peer() PeerInfo {
	return PeerInfo{Service: c.peerService, Engines: int(c.peerEngines), Parent: c.parent, OurID: c.id, TheirID: c.peerID}
}

// LocalAddr returns our address as the peer uses it, once the session is open. It is unset if the link cannot tell.
func (c *conn) LocalAddr() netip.Addr { return c.local }

// Unanswered returns how long the peer has owed an ack, beyond what the path takes.
func (c *conn) Unanswered(now clock.Instant) time.Duration {
	if c.state == closed {
		return 0
	}
	return max(0, c.liveness.unanswered(now)-c.probeTimeout())
}

// A call that is sent to a peer which has restarted unnoticed is in doubt, since the
// old process may have run it. So after a silence the peer must answer a ping first.
// The silence is long enough that the ping adds at most a hundredth to it.
const (
	minStaleSilence = 100 * time.Millisecond
	staleRoundTrips = 100
)

// IsQuiet reports whether the peer has been silent, and unasked, for so long that it may have restarted.
func (c *conn) IsQuiet(now clock.Instant) bool {
	return c.state == open && !c.liveness.awaitsAck() && c.isStale(now)
}

func (c *conn) isStale(now clock.Instant) bool {
	silence := now.Sub(c.liveness.heardAt)
	return silence > max(minStaleSilence, staleRoundTrips*c.paths.first.sent.RTT.Min) || !c.liveness.leaseFresh(now)
}

// admitStreams lets new streams start, or asks whether the peer is still there.
func (c *conn) admitStreams(best *path) {
	switch {
	case c.ch.Service != wire.Calls || !c.isStale(c.ch.now): // A dial can be repeated anyway.
		c.streams.Admit()
	case best.sent.InFlight == 0:
		best.ping = true
	}
}

// appendStreams fills a packet with frames of the streams, and notes in the plan whether it resends any.
func (p *path) appendStreams(b []byte, plan *packetPlan, k *sentRanges) []byte {
	c := p.conn
	out, resent, awaited := c.streams.Append(b, &k.streams)
	plan.resend = resent
	p.ping = p.ping || resent || awaited
	c.out.streamLead.add(len(out) - len(b))
	c.liveness.usedAt = c.ch.now
	return out
}

// receiveStreams takes a packet's frames of streams.
func (c *conn) receiveStreams(f *wire.Frames) error {
	if c.streams == nil {
		return errNoStreams
	}
	c.liveness.usedAt = c.ch.now
	return c.streams.Receive(f)
}

var errNoStreams = errors.New("a stream, which this endpoint does not take")

// A private session that has no streams ends after privateIdle at the side that opened it,
// and after twice that at the other, which so forgets the clients that have exited.
const privateIdle = 10 * time.Second

// idleLimit returns how long the session outlasts its use.
func (c *conn) idleLimit() time.Duration {
	lease := leaseFor(c.ch.PeerTimeout)
	switch {
	case !c.IsPrivate():
		return lease
	case c.paths.initiator:
		return min(lease, privateIdle)
	}
	return min(lease, 2*privateIdle)
}

// opensForStreams reports whether only streams wait for the session to open. Those fail at
// once where TCP would, while an operation waits for a peer that may start late.
func (c *conn) opensForStreams() bool {
	return c.state == opening && c.streams.Len() > 0 && !c.initiator.hasOps()
}

// failIfUnroutable ends such an opening if the host has refused its Hello for good.
func (c *conn) failIfUnroutable(f udpx.Failure) {
	err := f.Err
	passing := errors.Is(err, syscall.ENOBUFS) || errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)
	if c.opensForStreams() && f.Route.Port == 0 && !passing {
		cause := c.peerError(channel.ErrUnreachable, "sending failed: "+err.Error())
		cause.Cause = err
		c.close(cause)
	}
}
