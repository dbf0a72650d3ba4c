package native

import (
	"fmt"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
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

// newKeys returns the keys of the session with these ids, and logs them if that was asked for.
func (ch *Channel) newKeys(k *handshake.Keys, id, peerID uint64) *keys {
	if w := ch.opts.KeyLog; w != nil {
		// The log is only a debugging aid, so its failure must not stop the session.
		_, _ = fmt.Fprintf(w, "RXD_TRAFFIC_KEY %016x %x\nRXD_TRAFFIC_KEY %016x %x\n", peerID, k.Send, id, k.Recv)
	}
	return &keys{
		binding: k.Binding(), secret: k.Secret,
		send: wire.NewKey(k.Send), current: wire.NewKey(k.Recv), lifetime: ch.opts.KeyLifetime,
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

// epoch returns that of the key last chosen. k may be nil.
func (k *keys) epoch() keyEpoch {
	if k == nil {
		return 0
	}
	return k.sendEpoch
}

func (k *keys) onAck(epoch keyEpoch) { k.confirmed = k.confirmed || epoch == k.sendEpoch }

// chooseKey marks h as sealed, and moves to the next key if that is due.
func (k *keys) chooseKey(h *wire.Header) {
	if k.sealed >= k.lifetime && k.confirmed {
		k.send, k.sendEpoch, k.sealed, k.confirmed = k.send.Next(), k.sendEpoch+1, 0, false
	}
	h.Sealed, h.KeyPhase = true, k.sendEpoch&1 == 1
}

// encrypt seals a packet, whose header is written, under the key last chosen.
func (k *keys) encrypt(h *wire.Header, packet []byte) {
	k.sealed++
	k.send.Seal(h, packet)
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

func (k *keys) forgetPrevious() { k.previous, k.forgetAt = nil, 0 }
