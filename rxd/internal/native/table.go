package native

import (
	"slices"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// A sessionTable finds a channel's sessions.
type sessionTable struct {
	byID       container.Map[uint64, *conn] // by session id, and by the id of a Hello in progress
	byPeerID   container.Map[uint64, *conn] // by the id that a Reset names
	byAddr     chains[sessionKey]
	byEndpoint chains[uint64] // the open ones, by the name that their peers claim
	latest     *conn          // the last that forData found
}

// chains keep the few sessions that share a key, newest first. Slices would take more memory.
type chains[K comparable] struct {
	first container.Map[K, *conn]
	link  int // which of conn.next they use
}

func (t *chains[K]) get(key K) (all []*conn) {
	for c := t.first.Get(key); c != nil; c = c.next[t.link] {
		all = append(all, c)
	}
	return all
}

func (t *chains[K]) add(key K, c *conn) {
	c.next[t.link] = t.first.Get(key)
	t.first.Set(key, c)
}

func (t *chains[K]) remove(key K, c *conn) {
	all := t.get(key)
	t.first.Delete(key)
	for _, other := range slices.Backward(all) {
		if other != c {
			t.add(key, other)
		}
	}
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
		for _, c := range t.byAddr.get(sessionKey{from, private}) {
			if c.peerID == peerID {
				return c
			}
		}
	}
	return nil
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
func (c *conn) siblings() []*conn {
	return slices.DeleteFunc(c.ch.sessions.byAddr.get(c.key()), func(s *conn) bool { return s == c })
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
	t.byAddr.remove(c.key(), c)
	t.byEndpoint.remove(c.samePeer.endpoint, c)
}
