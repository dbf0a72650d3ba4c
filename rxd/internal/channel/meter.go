package channel

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A LimitMeter adds up the time that one session spends under each Limit. The
// zero value is under none.
type LimitMeter struct {
	limit Limit
	since clock.Instant
	spent Limited
}

// Set notes what holds the session back from now on, here and in the endpoint's totals.
func (m *LimitMeter) Set(now clock.Instant, l Limit, total *Stats) {
	if m.limit != NoLimit {
		m.spent[m.limit] += now.Sub(m.since)
		total.limits[m.limit].add(now, -1)
	}
	if l != NoLimit {
		total.limits[l].add(now, 1)
	}
	m.limit, m.since = l, now
}

// Current returns what holds the session back now.
func (m *LimitMeter) Current() Limit { return m.limit }

// Read returns the present limit, and the time under each until now.
func (m *LimitMeter) Read(now clock.Instant, total *Stats) (Limit, Limited) {
	m.Set(now, m.limit, total)
	return m.limit, m.spent
}

// A limitTotal is the time that all sessions have spent under one Limit. It is a
// line in the clock's reading, whose slope is how many are under it now.
type limitTotal struct{ sessions, offset time.Duration }

func (t *limitTotal) add(now clock.Instant, sessions time.Duration) {
	t.sessions += sessions
	t.offset -= sessions * time.Duration(now)
}

// Limited returns the time under each Limit until now, summed over sessions.
func (s *Stats) Limited(now clock.Instant) (sum Limited) {
	for l, t := range s.limits {
		sum[l] = t.offset + t.sessions*time.Duration(now)
	}
	return sum
}
