package native

import (
	"crypto/tls"
	"fmt"
	"slices"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/tlsauth"
)

// An identity is what TLS has proved about a session's peer, and what the
// application expects of it. A session serves both directions, so one that the
// peer opened may later have to pass the check of one that we dial. Operations
// wait while it has not.
type identity struct {
	conn     *conn
	state    *tls.ConnectionState // nil until the handshake has passed
	proved   []string             // the names that it has passed under
	unproved []string             // further names that operations are meant for
	giveUpAt clock.Instant        // of the check that is running, if any
}

// TLS implements channel.Certified.
func (c *conn) TLS() *tls.ConnectionState {
	if c.identity == nil {
		return nil
	}
	return c.identity.state
}

// Expect implements channel.Certified.
func (c *conn) Expect(name string) {
	if id := c.identity; !slices.Contains(id.proved, name) && !slices.Contains(id.unproved, name) {
		id.unproved = append(id.unproved, name)
		id.checkIfNeeded()
	}
}

// HasProved implements channel.Certified.
func (c *conn) HasProved(name string) bool {
	return c.identity != nil && slices.Contains(c.identity.proved, name)
}

// inDoubt reports whether the peer has yet to pass as who is expected. An
// endpoint without TLS has nil identities, which are never in doubt.
func (id *identity) inDoubt() bool { return id != nil && len(id.unproved) > 0 }

// nameToDial returns what the peer must prove in a handshake that we begin.
func (id *identity) nameToDial() string {
	if names := slices.Concat(id.proved, id.unproved); len(names) > 0 {
		return names[0]
	}
	return id.conn.ch.opts.TLS.Name("", id.conn.addr.Addr())
}

// adopt takes the result of a handshake, in which the peer has passed under a
// name, or only as a client if that is empty.
func (id *identity) adopt(state *tls.ConnectionState, name string) {
	// What an earlier try at opening proved may have been of another peer.
	id.state, id.proved, id.unproved = state, nil, append(id.proved, id.unproved...)
	if name != "" {
		id.pass(name)
	}
}

func (id *identity) pass(name string) {
	id.proved = append(id.proved, name)
	id.unproved = slices.DeleteFunc(id.unproved, func(s string) bool { return s == name })
	id.checkIfNeeded()
}

func (id *identity) checkIfNeeded() {
	if !id.inDoubt() || id.state == nil || id.giveUpAt != 0 || id.conn.state == closed {
		return
	}
	c, ch, state, name := id.conn, id.conn.ch, id.state, id.unproved[0]
	id.giveUpAt = ch.opts.Now().Add(ch.PeerTimeout)
	c.wakeBy(id.giveUpAt)
	var failure *tlsauth.Failure
	ch.opts.Offload(func() { failure = ch.opts.TLS.CheckAsDialled(*state, name) }, func(now clock.Instant) {
		ch.now, id.giveUpAt = now, 0
		switch {
		case c.state == closed:
		case state != id.state: // The opening has started over.
			id.checkIfNeeded()
		case failure != nil:
			id.reject(failure)
		default:
			id.pass(name)
			c.activate()
		}
	})
}

func (id *identity) reject(f *tlsauth.Failure) {
	c := id.conn
	c.ch.Stats.Drop(string(f.Kind))
	if c.state > tentative {
		c.sendGoodbye()
	}
	c.failHandshake(f)
}

func (id *identity) expire() {
	if ch := id.conn.ch; due(id.giveUpAt, ch.now) {
		id.reject(&tlsauth.Failure{
			Kind: tlsauth.Kind(dropHandshakeTimeout),
			Text: fmt.Sprintf("a callback of Config.TLS has not returned in %v", ch.PeerTimeout),
		})
	}
}
