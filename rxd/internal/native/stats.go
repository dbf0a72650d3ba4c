package native

import (
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

type traffic = channel.Traffic

// sessionStats are one session's counters. They add to the endpoint's as they
// change, so that those outlast the session.
type sessionStats struct {
	total   *channel.Stats
	traffic traffic
	limit   channel.LimitMeter
}

// count applies f to both sets of counters. The compiler inlines it, and f.
func (s *sessionStats) count(f func(*traffic)) {
	f(&s.traffic)
	f(&s.total.Traffic)
}
