package native

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/handshake"
)

// defaultKeyLifetime is half of what RFC 9001, section 6.6, allows AES-GCM for
// packets of the largest size.
const defaultKeyLifetime = 1 << 22

// keys seal a session. Each direction moves to its next key on its own, and
// only after the peer has acked a packet under the current one, so the
// receiver is never more than one phase behind.
type keys struct {
	binding   uint64 // see handshake.Keys
	secret    []byte // that the peer has last shown, if the endpoint has secrets
	suspended bool   // that one has been removed, and the peer has yet to show another

	send      *wire.Key
	sendEpoch keyEpoch
	confirmed bool
	sealed    uint64 // packets under send
	lifetime  uint64

	previous, current, next *wire.Key
	recvPhase               bool
	forgetAt                clock.Instant // when previous is dropped; zero until that has been timed
}

// A keyEpoch counts a sender's keys. A header has only its lowest bit, by which
// a very late ack could not be told from one for the key after the next.
type keyEpoch uint8

// keyLogMu takes turns for all endpoints, since contexts and engines share a key log.
var keyLogMu sync.Mutex

// newKeys returns the keys of the session with these ids, and logs them if that was asked for.
func (ch *Channel) newKeys(k *handshake.Keys, id, peerID uint64) *keys {
	if w := ch.opts.KeyLog; w != nil {
		keyLogMu.Lock()
		defer keyLogMu.Unlock()
		// The log is only a debugging aid, so its failure must not stop the session.
		_, _ = fmt.Fprintf(w, "RXD_TRAFFIC_KEY %016x %x\nRXD_TRAFFIC_KEY %016x %x\n", peerID, k.Send, id, k.Recv)
	}
	ch.plaintext = slices.Grow(ch.plaintext, 1<<16) // Only a sealed endpoint pays for it.
	return &keys{
		binding: k.Binding(), secret: k.Secret,
		send: wire.NewKey(k.Send), current: wire.NewKey(k.Recv), lifetime: cmp.Or(ch.opts.KeyLifetime, defaultKeyLifetime),
	}
}

// tagLen returns what sealing adds to a packet. A session that is not sealed has nil keys.
func (k *keys) tagLen() int {
	if k == nil {
		return 0
	}
	return wire.TagLen
}

// needsAck reports whether the key is half used up, and cannot be replaced until the peer acks it.
func (k *keys) needsAck() bool { return !k.confirmed && k.sealed >= k.lifetime/2 }

func (k *keys) onAck(epoch keyEpoch) { k.confirmed = k.confirmed || epoch == k.sendEpoch }

// chooseKey marks h as sealed, and moves to the next key if that is due.
func (k *keys) chooseKey(h *wire.Header) {
	if k.sealed >= k.lifetime && k.confirmed {
		k.send, k.sendEpoch, k.sealed, k.confirmed = k.send.Next(), k.sendEpoch+1, 0, false
	}
	h.Sealed, h.KeyPhase = true, k.sendEpoch&1 == 1
}

// encrypt seals a packet, whose header is written, under the key last chosen, and returns that key's epoch.
func (k *keys) encrypt(h *wire.Header, packet []byte) keyEpoch {
	k.sealed++
	k.send.Seal(h, packet)
	return k.sendEpoch
}

// open decrypts a packet into dst, and follows the peer to its next key.
func (k *keys) open(dst []byte, h *wire.Header, packet []byte) ([]byte, bool) {
	if h.KeyPhase == k.recvPhase {
		return k.current.Open(dst, h, packet)
	}
	if k.previous != nil {
		if body, ok := k.previous.Open(dst, h, packet); ok {
			return body, true
		}
	}
	if k.next == nil {
		k.next = k.current.Next()
	}
	body, ok := k.next.Open(dst, h, packet)
	if ok {
		k.previous, k.current, k.next, k.recvPhase = k.current, k.next, nil, h.KeyPhase
		k.forgetAt = 0
	}
	return body, ok
}

// minKeyOverlap is the least time for which late packets under the previous key are taken.
const minKeyOverlap = 100 * time.Millisecond

// timePreviousKey follows a packet that may have changed the key. The previous
// one is kept for three probe timeouts (RFC 9001, section 6.5), and no longer,
// so that whoever reads our memory later cannot open the packets that it sealed.
func (c *conn) timePreviousKey() {
	if k := c.keys; k.previous != nil && k.forgetAt == 0 {
		k.forgetAt = c.ch.now.Add(max(minKeyOverlap, 3*c.probeTimeout()))
		c.wakeBy(k.forgetAt)
	}
}

// deadline returns when the previous key is dropped, or zero. k may be nil.
func (k *keys) deadline() clock.Instant {
	if k == nil {
		return 0
	}
	return k.forgetAt
}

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
