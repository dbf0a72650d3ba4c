//go:build !windows

package clock

import "time"

var epoch = time.Now().Add(-time.Hour)

// Now reads the process's monotonic clock.
func Now() Instant { return Instant(time.Since(epoch)) }
