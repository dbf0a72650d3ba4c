package udpx

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/progress"
)

// A Waker is how a link ends the sleep of whoever armed it. Several links may
// share one. Make it with [NewWaker]: the zero value is not usable.
//
// Links call Wake and Watch, which are safe for concurrent use, even after
// Close. Only the waker's owner calls Sleep and Close, one call at a time.
type Waker progress.Parker

// NewWaker returns a waker for [Endpoint.Arm]. On Linux it holds two
// descriptors until Close.
func NewWaker() (*Waker, error) {
	p, err := progress.NewParker()
	return (*Waker)(p), err
}

// Wake ends the current sleep, or else the next one. A nil waker has nobody to wake.
func (w *Waker) Wake() {
	if w != nil {
		(*progress.Parker)(w).Wake()
	}
}

// Watch asks for one wake-up when fd is readable, or writable too if write is
// set. It works on Linux; elsewhere a link calls Wake from a goroutine.
func (w *Waker) Watch(fd int, write bool) error { return (*progress.Parker)(w).Watch(fd, write) }

// Sleep blocks until a wake-up, for at most d. It may return early, so poll
// and arm the links again before the next one. Do not call it after Close.
func (w *Waker) Sleep(d time.Duration) {
	now := clock.Now()
	(*progress.Parker)(w).Park(now.Add(min(max(d, 0), clock.Never.Sub(now))))
}

// Close frees the waker. Closing again does nothing.
func (w *Waker) Close() error {
	(*progress.Parker)(w).Close()
	return nil
}
