package native

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// maxLinkWindow keeps a receiver's backlog, and so the wait of a small message
// behind it, to a fraction of a millisecond at the speed of a core.
const maxLinkWindow = 1 << 20

// linkWindow returns how many bytes one peer may have waiting in our link.
func (ch *Channel) linkWindow() uint64 {
	senders := max(1, ch.senders.current, ch.senders.previous)
	return min(maxLinkWindow, uint64(ch.info.RecvBuffer)*3/4/uint64(senders))
}

// A senderCount estimates how many peers are sending in bulk, to divide the
// link's receive buffer among them.
type senderCount struct {
	epoch             clock.Instant // when the current one began
	current, previous int
}

const senderEpoch = 10 * time.Millisecond

// count counts a peer once an epoch. countedAt is the peer's own note of the last such epoch.
func (s *senderCount) count(now clock.Instant, countedAt *clock.Instant) {
	if age := now.Sub(s.epoch); age > senderEpoch {
		s.epoch, s.previous, s.current = now, s.current, 0
		if age > 2*senderEpoch {
			s.previous = 0
		}
	}
	if *countedAt != s.epoch {
		*countedAt = s.epoch
		s.current++
	}
}
