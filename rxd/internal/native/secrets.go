package native

import (
	"bytes"
	"slices"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// SetSecrets changes the secrets. A session whose own is no longer among them carries
// nothing until its peer has shown one that is, in a query. If it cannot, the session ends.
func (ch *Channel) SetSecrets(now clock.Instant, secrets [][]byte) {
	old := ch.opts.Secrets
	ch.now, ch.opts.Secrets = now, secrets
	removed := func(secret []byte) bool {
		return !slices.ContainsFunc(secrets, func(s []byte) bool { return bytes.Equal(s, secret) })
	}
	for _, c := range ch.timers.Values() {
		switch {
		case c.state >= closing:
		case c.keys != nil && removed(c.keys.secret):
			c.suspend()
		case c.hello != nil && slices.ContainsFunc(old, removed):
			c.startHello(c.hello.query) // It may be trying one of those.
		}
	}
}

// suspend follows the removal of the secret that the peer has shown.
func (c *conn) suspend() {
	switch c.state {
	case tentative:
		c.close(channel.ErrSuperseded)
	case confirming:
		c.restartOpening()
	default:
		c.keys.suspended = true
		c.startHello(c.peerID)
	}
}

// isSuspended reports whether the session must neither send nor take data. k may be nil.
func (k *keys) isSuspended() bool { return k != nil && k.suspended }

// resume takes the answer to a query, in which the peer has shown a secret and that it has the session.
func (c *conn) resume(secret []byte) {
	c.keys.secret, c.keys.suspended = secret, false
	c.activate()
}

// failSuspended ends a session whose peer has shown no current secret.
func (c *conn) failSuspended() {
	c.abandon(c.peerError(channel.ErrUnreachable, "the secret of the session has been removed, and it has shown no other"))
}

// queryAnswer returns what answers a query about the session, which the answering side
// knows by id. Keys are mixed in, so that no other session with that id can pass for it.
func (c *conn) queryAnswer(id uint64) uint64 {
	if c.keys == nil {
		return id
	}
	return id ^ c.keys.binding
}
