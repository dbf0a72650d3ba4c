package rxd

import (
	"bytes"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/udpx"
)

// maxComplaints bounds the ICMP errors that wait for a poll. More are dropped, as the network may drop any.
const maxComplaints = 1024

// onICMP takes an error from inside the link. Contexts share a port, so the kernel
// may have told another than the one that sent the packet.
func (e *Endpoint) onICMP(said udpx.ICMPError, quote []byte) {
	sender := e
	var h wire.Header
	if h.Parse(quote) == nil && int(h.From) < len(e.group.contexts) {
		sender = e.group.contexts[h.From].Load()
	}
	quote = bytes.Clone(quote)
	tell := func(to *Endpoint) {
		if to != nil && to.inbox.backlog() < maxComplaints {
			to.callInPoll(func(now clock.Instant) { to.channels.wire.Complained(now, &said, quote) })
		}
	}
	tell(sender)
	e.eachOtherShard(tell) // A packet does not say which shard has sent it.
}
