package diag

import (
	"context"
	"time"
)

const (
	// sampleEvery is how often a stream's session is looked at. The server's reads
	// and writes bring the client no completions, so nothing else shows that the
	// last of them has come.
	sampleEvery = 10 * time.Millisecond
	// A silence is an outage once it has lasted both minOutage and
	// outageRoundTrips. Recovery from ordinary loss takes less.
	minOutage        = 250 * time.Millisecond
	outageRoundTrips = 4
)

// A flow is one of a client's endpoints, and what its path has shown in a stream.
type flow struct {
	transport
	outages outageClock
	rtt     rttSamples
}

// runUntil keeps the test going until the given time, or until done reports true.
func (f *flow) runUntil(ctx context.Context, until time.Time, done func() bool) (err error) {
	for now := time.Now(); err == nil && !done() && now.Before(until); now = time.Now() {
		err = runFor(ctx, min(sampleEvery, until.Sub(now)), f.turn, done)
		p := f.pulse()
		if p.heard != f.outages.last.heard {
			f.rtt.add(p)
		}
		f.outages.advance(time.Since(now), p)
	}
	return err
}

// end waits until the test is over. The transport notices a dead server, so
// this only gives up on a live one that moves no data.
func (f *flow) end(ctx context.Context, cfg ClientConfig) error {
	const keepAlives = 16 << 10 // more bytes than an idle session moves in that time
	patience, over := patienceFor(cfg.Timeout), func() bool { return f.ended() != nil }
	f.stop()
	for {
		before := f.pulse().moved
		if err := f.runUntil(ctx, time.Now().Add(patience), over); err != nil || over() {
			return err
		}
		if f.pulse().moved-before < keepAlives {
			return stalled(cfg.Server, patience)
		}
	}
}

// A pulse is the state of the path to the server.
type pulse struct {
	heard, moved  uint64        // packets received so far, and bytes in both directions
	rtt, leastRTT time.Duration // zero if unknown
	unanswered    time.Duration // how long the server has owed an ack
}

// rttSamples sum up the round trips that were seen during a stream.
type rttSamples struct {
	Count int           `json:"count"`
	Sum   time.Duration `json:"sum_ns"`
	Least time.Duration `json:"least_ns"`
}

func (s *rttSamples) add(p pulse) {
	if p.rtt > 0 {
		*s = s.plus(1, rttSamples{1, p.rtt, p.leastRTT})
	}
}

func (s rttSamples) plus(sign int, t rttSamples) rttSamples {
	if s.Least == 0 || t.Least > 0 && t.Least < s.Least {
		s.Least = t.Least
	}
	return rttSamples{s.Count + sign*t.Count, s.Sum + time.Duration(sign)*t.Sum, s.Least}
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
	// A server that cannot hear us may still be heard. The count falls to zero when the session ends.
	heard := p.heard > c.last.heard && p.unanswered < max(minOutage/2, 2*p.rtt)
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
