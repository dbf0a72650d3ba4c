package native

import (
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

type traffic = channel.Traffic

// sessionStats are one session's counters. They add to the endpoint's as they
// change, so that those outlast the session.
type sessionStats struct {
	total      *channel.Stats
	traffic    traffic
	limit      channel.Limit
	limitSince clock.Instant
	limited    channel.Limited
}

// count applies f to both sets of counters. The compiler inlines it, and f.
func (s *sessionStats) count(f func(*traffic)) {
	f(&s.traffic)
	f(&s.total.Traffic)
}

// setLimit accounts for the time spent under the previous limit.
func (s *sessionStats) setLimit(now clock.Instant, l channel.Limit) {
	if s.limit != channel.NoLimit {
		d := now.Sub(s.limitSince)
		s.limited[s.limit] += d
		s.total.Limited[s.limit] += d
	}
	s.limit, s.limitSince = l, now
}
