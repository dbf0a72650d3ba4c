package progress

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/udpfab/udpfab/internal/clock"
)

// A Parker puts a goroutine to sleep until a descriptor is ready, a deadline
// passes or Wake is called.
//
// The goroutine sleeps in a seat, in the runtime's poller. An engine's parker has
// a gate between the events and that seat. While the gate is shut the sleeper is
// left in peace, because someone else polls.
type Parker struct {
	// armed is set while the link and the timer are ready for a sleep,
	// so that whoever changes the endpoint's work must tell the parker.
	armed atomic.Bool

	mu     sync.Mutex
	events events
	seat   seat
	woken  bool // Wake was called behind the shut gate
	closed bool
}

// NewParker returns a parker with no gate. On Linux it holds two descriptors until Close.
func NewParker() (*Parker, error) { return newParker(false) }

func newParker(gated bool) (*Parker, error) {
	p := new(Parker)
	if err := p.open(gated); err != nil {
		p.Close()
		return nil, fmt.Errorf("make a wait descriptor: %w", err)
	}
	return p, nil
}

// Wake ends the current sleep, or else the next one.
func (p *Parker) Wake() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wake()
}

func (p *Parker) wake() {
	if p.seat.shut.Load() {
		p.woken = true
	} else {
		p.seat.ring()
	}
}

// summon ends the current sleep, or else the next one, even behind a shut gate.
func (p *Parker) summon() {
	if !p.seat.rung.Load() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.seat.ring()
	}
}

// wakeIfArmed is Wake for a change that the next arming would see by itself.
func (p *Parker) wakeIfArmed() {
	if p.armed.Load() && p.armed.CompareAndSwap(true, false) {
		p.Wake()
	}
}

// Park sleeps until the deadline at the latest. It may return early.
func (p *Parker) Park(deadline clock.Instant) {
	p.prepare(deadline)
	p.sleep()
}

// prepare sets the deadline of the next sleep.
func (p *Parker) prepare(deadline clock.Instant) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed {
		p.events.prepare(deadline)
	}
}

// hasten ends the current sleep by the deadline at the latest.
func (p *Parker) hasten(deadline clock.Instant) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed {
		p.events.hasten(clock.Now(), deadline)
	}
}

// sleep blocks in the seat. The caller must poll before it sleeps again.
func (p *Parker) sleep() {
	p.seat.wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.seat.silence()
	if !p.seat.shut.Load() {
		p.armed.Store(false)
		p.events.useUp()
	}
}

// shutGate keeps events from the seat, for someone who now polls.
func (p *Parker) shutGate() {
	if p.armed.Load() {
		p.armed.Store(false)
	}
	if p.seat.shut.Load() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.seat.shut.Store(true)
	p.connectSeat(false)
}

// openGate undoes shutGate.
func (p *Parker) openGate() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.seat.shut.Swap(false) {
		p.connectSeat(true)
	}
	if p.woken {
		p.woken = false
		p.seat.ring()
	}
}

// isWatching reports whether work would wake the goroutine in the seat.
func (p *Parker) isWatching() bool { return p.armed.Load() && !p.seat.shut.Load() }

// Close frees the descriptors, and ends any sleep.
func (p *Parker) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed {
		p.closed = true
		p.close()
	}
}
