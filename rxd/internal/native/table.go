package native

import (
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// A sessionTable finds a channel's sessions.
type sessionTable struct {
	byID     container.Map[uint64, *conn]     // by session id, and by the id of a Hello in progress
	byPeerID container.Map[uint64, *conn]     // by the id that a Reset names
	byAddr   container.Map[sessionKey, *conn] // the first of a chain of siblings
	samePeer samePeerTable
	latest   *conn // the last that forData found
}

// A sessionKey is what siblings have in common. They replace each other, and a private session has none.
type sessionKey struct {
	channel.Address
	private uint64
}

func (c *conn) key() sessionKey { return sessionKey{c.addr, c.private} }

// openedBy returns the session for a peer's Hello with this id, or nil.
func (t *sessionTable) openedBy(from channel.Address, peerID uint64) *conn {
	for _, private := range [...]uint64{0, peerID} {
		for c := t.byAddr.Get(sessionKey{from, private}); c != nil; c = c.sibling {
			if c.peerID == peerID {
				return c
			}
		}
	}
	return nil
}

func (t *sessionTable) add(c *conn) {
	t.byID.Set(c.id, c)
	t.addByAddr(c)
}

func (t *sessionTable) addByAddr(c *conn) {
	c.sibling = t.byAddr.Get(c.key())
	t.byAddr.Set(c.key(), c)
}

// move changes c's address.
func (t *sessionTable) move(c *conn, to channel.Address) {
	t.removeByAddr(c)
	c.addr = to
	t.addByAddr(c)
}

// forData returns the session that takes Data packets with this id, or nil.
// Packets come in runs, so most need no look-up.
func (t *sessionTable) forData(id uint64) *conn {
	if c := t.latest; c != nil && c.id == id {
		return c
	}
	c := t.byID.Get(id)
	if c == nil || c.id != id || c.state == opening {
		return nil
	}
	t.latest = c
	return c
}

// siblings returns the other sessions with c's address.
func (t *sessionTable) siblings(c *conn) (all []*conn) {
	for s := t.byAddr.Get(c.key()); s != nil; s = s.sibling {
		if s != c {
			all = append(all, s)
		}
	}
	return all
}

// addPeerID lets a Reset find c. Peers choose their own ids, so the first to
// use one keeps it, and a second cannot take over its Resets.
func (t *sessionTable) addPeerID(c *conn) {
	if t.byPeerID.Get(c.peerID) == nil {
		t.byPeerID.Set(c.peerID, c)
	}
}

func (t *sessionTable) removePeerID(c *conn) {
	if t.byPeerID.Get(c.peerID) == c {
		t.byPeerID.Delete(c.peerID)
	}
}

func (t *sessionTable) remove(c *conn) {
	if t.latest == c {
		t.latest = nil
	}
	t.byID.Delete(c.id)
	t.removePeerID(c)
	t.removeByAddr(c)
	t.samePeer.remove(c)
}

func (t *sessionTable) removeByAddr(c *conn) {
	prev := t.byAddr.Get(c.key())
	switch {
	case prev != c:
		for prev.sibling != c {
			prev = prev.sibling
		}
		prev.sibling = c.sibling
	case c.sibling != nil:
		t.byAddr.Set(c.key(), c.sibling)
	default:
		t.byAddr.Delete(c.key())
	}
}
