package native

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// Two endpoints have several sessions if either is reached at several addresses.
// A handshake names its endpoint, but anybody can claim any name. So that only
// tells which sessions may be kin, and two are joined once the other end of each
// has vouched for the other.

// maxKin bounds the sessions under one name, and so the work that each causes.
const maxKin = 16

// kinship is what a session knows of its relation to others.
type kinship struct {
	endpoint uint64         // the name that the peer claims; zero if it has none
	opened   netip.AddrPort // the peer's address in the handshake
	vouches  []uint64       // the latest that the peer has sent
}

// A kinTable holds the open sessions by the name that their peers claim.
type kinTable struct {
	byEndpoint container.Map[uint64, []*conn]
}

// endpointName returns our name, which is as random as the key and tells nothing of it.
func endpointName(cookieKey *[32]byte) uint64 {
	sum := sha256.Sum256(cookieKey[:])
	return binary.LittleEndian.Uint64(sum[:]) | 1
}

// add takes a session that has just opened, and vouches for it and its kin.
func (t *kinTable) add(c *conn) {
	others := t.byEndpoint.Get(c.kin.endpoint)
	if c.kin.endpoint == 0 || c.IsPrivate() || len(others) == maxKin {
		return
	}
	c.kin.opened = c.addr.AddrPort
	for _, other := range others {
		if other.state < closing {
			vouch(c, other)
			vouch(other, c)
		}
	}
	t.byEndpoint.Set(c.kin.endpoint, append(others, c))
}

func (t *kinTable) remove(c *conn) {
	rest := slices.DeleteFunc(t.byEndpoint.Get(c.kin.endpoint), func(other *conn) bool { return other == c })
	if len(rest) == 0 {
		t.byEndpoint.Delete(c.kin.endpoint)
	} else {
		t.byEndpoint.Set(c.kin.endpoint, rest)
	}
}

// vouch tells the peer of one session that another is ours too.
//
// The ids alone would not do, since a third party can open a session to each of
// us with the other's id. It cannot also be at our address, nor at the peer's.
func vouch(on, other *conn) {
	var ours netip.AddrPort
	if on.kin.opened != other.kin.opened {
		ours = netip.AddrPortFrom(other.local, on.ch.info.LocalAddr.Port())
	}
	on.out.pushRecord(&wire.Op{Kind: wire.Vouch}, unit.Offset(wire.VouchID(other.id, other.peerID, ours)))
}

// vouchesFor reports whether the peer of k has said that it also has c.
func (k *kinship) vouchesFor(c *conn) bool {
	return slices.Contains(k.vouches, wire.VouchID(c.peerID, c.id, netip.AddrPort{})) ||
		slices.Contains(k.vouches, wire.VouchID(c.peerID, c.id, c.kin.opened))
}

// handleVouch joins c with each session for which that completes the proof.
func (t *kinTable) handleVouch(c *conn, id uint64) {
	if len(c.kin.vouches) == maxKin {
		c.kin.vouches = slices.Delete(c.kin.vouches, 0, 1)
	}
	c.kin.vouches = append(c.kin.vouches, id)
	for _, other := range t.byEndpoint.Get(c.kin.endpoint) {
		if other != c && !c.IsPrivate() && c.kin.vouchesFor(other) && other.kin.vouchesFor(c) {
			c.handler.Joined(other.handler)
		}
	}
}

// moveTo follows the peer to an address that it has proved. Whoever comes from
// the old one is then somebody else, and does not replace this session.
func (c *conn) moveTo(to netip.AddrPort) {
	if to != c.addr.AddrPort {
		c.ch.sessions.move(c, channel.Address{AddrPort: to, Context: c.addr.Context})
		c.handler.Moved(to)
	}
}
