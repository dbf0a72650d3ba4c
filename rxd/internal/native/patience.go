package native

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// In a conversation the peer holds each ack for its answer. That costs us
// nothing if we have nothing else to get on with, and we then wait for it
// patiently. Otherwise the usual probe asks for the ack, and the peer stops
// holding them for a while.

// A focus knows whether the endpoint has lately exchanged data with one peer
// only. With several, a send that waits for its ack may be holding up the
// program's next send, or its next client.
type focus struct {
	on          *conn
	sharedUntil clock.Instant
}

// focusMemory is longer than the pauses between the turns of a conversation.
const focusMemory = 10 * time.Millisecond

// onData takes data that c has sent or received.
func (f *focus) onData(now clock.Instant, c *conn) {
	if f.on == c {
		return
	}
	if f.on != nil && now >= f.sharedUntil {
		f.on.activate() // It may be waiting patiently, and must set its timer anew.
	}
	f.on, f.sharedUntil = c, now.Add(focusMemory)
}

// isPatient reports whether the path can wait for an ack that the peer may be
// holding. While we hold one too, each side may be waiting for the other.
func (p *path) isPatient() bool {
	c := p.conn
	return p.acks.InConversation() && !p.acks.Owed() && c.stats.limit.Current() == channel.NoLimit &&
		p.sent.QuietSince() >= c.ch.focus.sharedUntil
}
