package diag

import (
	"time"
)

const (
	// sampleEvery is how often a stream's session is looked at.
	sampleEvery = 20 * time.Millisecond
	// A silence is an outage once it has lasted both minOutage and
	// outageRoundTrips. Recovery from ordinary loss takes less.
	minOutage        = 250 * time.Millisecond
	outageRoundTrips = 4
)

// A pulse is the state of the path to the server.
type pulse struct {
	heard         uint64        // packets received so far
	rtt, leastRTT time.Duration // zero if unknown
	unanswered    time.Duration // how long the server has owed an ack
}

// rttSamples sum up the round trips that were seen during a stream.
type rttSamples struct {
	Count int64         `json:"count"`
	Sum   time.Duration `json:"sum_ns"`
	Least time.Duration `json:"least_ns"`
}

func (s *rttSamples) add(p pulse) {
	if p.rtt > 0 {
		*s = s.plus(rttSamples{1, p.rtt, p.leastRTT})
	}
}

func (s rttSamples) plus(t rttSamples) rttSamples {
	if s.Least == 0 || t.Least > 0 && t.Least < s.Least {
		s.Least = t.Least
	}
	return rttSamples{s.Count + t.Count, s.Sum + t.Sum, s.Least}
}

func (s rttSamples) since(earlier rttSamples) rttSamples {
	return rttSamples{s.Count - earlier.Count, s.Sum - earlier.Sum, s.Least}
}

func (s rttSamples) mean() time.Duration { return s.Sum / time.Duration(max(s.Count, 1)) }

// An outageClock adds up the silences that are long enough to be outages.
type outageClock struct {
	pause   time.Duration // between a paced stream's operations, when silence is normal
	last    pulse
	silence time.Duration // since the last packet
	past    time.Duration // the outages that are over
}

// advance takes note of a pulse, read the given time after the one before.
func (c *outageClock) advance(elapsed time.Duration, p pulse) {
	// A server that cannot hear us may still be heard.
	heard := p.heard != c.last.heard && p.unanswered < max(minOutage/2, 2*p.rtt)
	// The packet that ends a silence may show that the round trip was that long.
	c.last = p
	if heard {
		c.past, c.silence = c.total(), 0
		return
	}
	// If this process was stopped, it cannot tell whether the server was silent.
	c.silence += min(elapsed, minOutage/2)
}

func (c *outageClock) total() time.Duration {
	if silence := c.silence - c.pause; silence >= max(minOutage, outageRoundTrips*c.last.rtt) {
		return c.past + silence
	}
	return c.past
}

// A monitor samples one flow of a stream.
type monitor struct {
	transport transport
	outages   outageClock
	rtt       rttSamples
}

// during samples for as long as step runs, which expects to hear from the server.
// Step gets a goroutine of its own, so that its loop pays nothing for the samples.
func (m *monitor) during(step func() error) error {
	done := make(chan error)
	go func() { done <- step() }()
	ticker := time.NewTicker(sampleEvery)
	defer ticker.Stop()
	for {
		began := time.Now()
		select {
		case err := <-done:
			m.sample(time.Since(began))
			return err
		case <-ticker.C:
			m.sample(time.Since(began))
		}
	}
}

func (m *monitor) sample(elapsed time.Duration) {
	p := m.transport.pulse()
	if p.heard != m.outages.last.heard {
		m.rtt.add(p)
	}
	m.outages.advance(elapsed, p)
}
