package channel

import "github.com/udpfab/udpfab/internal/clock"

// A LimitMeter adds up the time that one session spends under each Limit. The
// zero value is under none.
type LimitMeter struct {
	limit Limit
	since clock.Instant
	spent Limited
}

// Set notes what holds the session back from now on. The time under the limit
// so far goes into the endpoint's totals as well.
func (m *LimitMeter) Set(now clock.Instant, l Limit, total *Stats) {
	if m.limit != NoLimit {
		d := now.Sub(m.since)
		m.spent[m.limit] += d
		total.Limited[m.limit] += d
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
