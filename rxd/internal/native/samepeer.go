package native

import (
	"net/netip"
	"slices"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// Two endpoints have several sessions if either is reached at several addresses.
// A handshake names its endpoint, but anybody can claim any name. So that only
// tells which sessions may have the same peer, and two are joined once the other end of each
// has vouched for the other.

// maxSamePeer bounds the sessions under one name, and so the work that each causes.
const maxSamePeer = 16

// A samePeer is what a session knows of its relation to others.
type samePeer struct {
	endpoint uint64               // the name that the peer claims; zero if it has none
	opened   netip.AddrPort       // the peer's address in the handshake
	vouches  *[maxSamePeer]uint64 // the latest that the peer has sent, newest first; nil without any
}

// vouchForOthers follows the opening of c, and vouches for it and the other sessions under its peer's name.
func (c *conn) vouchForOthers() {
	byEndpoint := &c.ch.sessions.byEndpoint
	others := byEndpoint.get(c.samePeer.endpoint)
	if c.samePeer.endpoint == 0 || c.IsPrivate() || len(others) == maxSamePeer {
		return
	}
	c.samePeer.opened = c.addr.AddrPort
	for _, other := range others {
		if other.state < closing {
			vouch(c, other)
			vouch(other, c)
		}
	}
	byEndpoint.add(c.samePeer.endpoint, c)
}

// vouch tells the peer of one session that another is ours too.
//
// The ids alone would not do, since a third party can open a session to each of
// us with the other's id. It cannot also be at our address, nor at the peer's.
func vouch(on, other *conn) {
	var ours netip.AddrPort
	if on.samePeer.opened != other.samePeer.opened {
		ours = netip.AddrPortFrom(other.local, on.ch.info.LocalAddr.Port())
	}
	on.out.pushRecord(&wire.Op{Kind: wire.Vouch}, unit.Offset(wire.VouchID(other.id, other.peerID, ours)))
}

// vouchesFor reports whether the peer of k has said that it also has c.
func (k *samePeer) vouchesFor(c *conn) bool {
	return k.vouches != nil && (slices.Contains(k.vouches[:], wire.VouchID(c.peerID, c.id, netip.AddrPort{})) ||
		slices.Contains(k.vouches[:], wire.VouchID(c.peerID, c.id, c.samePeer.opened)))
}

// handleVouch joins c with each session for which that completes the proof.
func (c *conn) handleVouch(id uint64) {
	if c.samePeer.vouches == nil {
		c.samePeer.vouches = new([maxSamePeer]uint64)
	}
	vouches := c.samePeer.vouches
	copy(vouches[1:], vouches[:])
	vouches[0] = id
	for _, other := range c.ch.sessions.byEndpoint.get(c.samePeer.endpoint) {
		if other != c && !c.IsPrivate() && c.samePeer.vouchesFor(other) && other.samePeer.vouchesFor(c) {
			c.handler.Joined(other.handler)
		}
	}
}

// moveTo follows the peer to an address that it has proved. Whoever comes from
// the old one is then somebody else, and does not replace this session.
func (c *conn) moveTo(to netip.AddrPort) {
	if to != c.addr.AddrPort {
		c.ch.sessions.byAddr.remove(c.key(), c)
		c.addr.AddrPort = to
		c.ch.sessions.byAddr.add(c.key(), c)
		c.handler.Moved(to)
	}
}
