// Package clock has the monotonic time that protocol code takes as an argument.
package clock

import (
	"math"
	"time"
)

// An Instant is a count of nanoseconds on a monotonic clock, real or
// simulated. Every clock starts above zero, so zero can mean "unset".
type Instant int64

// Never is later than any real deadline.
const Never Instant = math.MaxInt64

// Add returns t+d.
func (t Instant) Add(d time.Duration) Instant { return t + Instant(d) }

// Sub returns t-u.
func (t Instant) Sub(u Instant) time.Duration { return time.Duration(t - u) }
