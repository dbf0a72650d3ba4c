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
// An engine's parker has two seats, and events go to one of them. The background
// goroutine sleeps in the back seat. A waiter can take the events over to the
// front seat and hand them back without waking it, and so gets its packet
// straight from the runtime's poller, as a blocking read does.
type Parker struct {
	// armed is set while the link and the timer are ready for a sleep, so that
	// whoever changes the endpoint's work must tell the parker.
	armed atomic.Bool

	mu          sync.Mutex
	events      events
	front, back seat
	onDuty      *seat // the one that events go to
	closed      bool
}

// NewParker returns a parker with only a front seat. On Linux it holds two
// descriptors until Close.
func NewParker() (*Parker, error) { return newParker(false) }

func newParker(backSeat bool) (*Parker, error) {
	p := new(Parker)
	p.onDuty = &p.front
	err := p.open()
	if err == nil && backSeat {
		p.onDuty = &p.back
		err = p.openBackSeat()
	}
	if err != nil {
		p.Close()
		return nil, fmt.Errorf("make a wait descriptor: %w", err)
	}
	return p, nil
}

// Wake ends the current sleep, or else the next one.
func (p *Parker) Wake() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.onDuty.ring()
}

// wakeIfArmed is Wake for a change that the next arming would see by itself.
func (p *Parker) wakeIfArmed() {
	if p.armed.Load() && p.armed.CompareAndSwap(true, false) {
		p.Wake()
	}
}

// Park sleeps in the front seat until the deadline at the latest. It may return early.
func (p *Parker) Park(deadline clock.Instant) {
	p.prepare(deadline)
	p.sleep(&p.front)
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
func (p *Parker) hasten(now, deadline clock.Instant) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed {
		p.events.hasten(now, deadline)
	}
}

// sleep blocks in a seat. The caller must poll before it sleeps again.
func (p *Parker) sleep(s *seat) {
	s.wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	s.silence()
	if p.onDuty == s {
		p.armed.Store(false)
		p.events.useUp()
	}
}

// takeOver sends events to the front seat.
func (p *Parker) takeOver() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.onDuty = &p.front
	p.connectBackSeat(false)
}

// handBack undoes takeOver.
func (p *Parker) handBack() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.onDuty = &p.back
	p.connectBackSeat(true)
	if p.front.rung {
		p.front.silence()
		p.back.ring()
	}
}

// takenOver reports whether events go to the front seat.
func (p *Parker) takenOver() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.onDuty == &p.front
}

// wakeAll ends the sleep in each seat.
func (p *Parker) wakeAll() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.front.ring()
	p.back.ring()
}

// Close frees the descriptors, and ends any sleep.
func (p *Parker) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed {
		p.closed = true
		p.close()
	}
}
