package clock

import "time"

// A Stopwatch sums the time that any number of things spend in some state. The sum
// is a line in the clock's reading, whose slope is how many are in that state now.
type Stopwatch struct{ running, offset time.Duration }

// Start notes that one more has entered the state.
func (w *Stopwatch) Start(now Instant) {
	w.running++
	w.offset -= time.Duration(now)
}

// Stop notes that one has left it.
func (w *Stopwatch) Stop(now Instant) {
	w.running--
	w.offset += time.Duration(now)
}

// Read returns the sum until now.
func (w *Stopwatch) Read(now Instant) time.Duration { return w.offset + w.running*time.Duration(now) }
