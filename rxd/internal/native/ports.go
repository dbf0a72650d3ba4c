package native

import (
	"errors"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// maxSparePorts bounds the sockets of an endpoint, whose sessions then share
	// them. If half of all routes are dead in each direction, one session in
	// 10,000 finds none among so many.
	maxSparePorts = 32
	// portLinger is how long a port stays open without a path. Answers to a draw
	// arrive in that time, and so does what was sent to a path before it moved.
	portLinger = time.Second
)

// A portPool holds the spare ports of all of a channel's sessions.
type portPool struct {
	link    udpx.PortOpener // nil if there are no ports to be had
	open    []sparePort
	turn    int           // the last that was shared
	closeAt clock.Instant // no port lapses earlier; zero: none will
}

type sparePort struct {
	number  uint16
	holders int
	until   clock.Instant // it stays open this long in any case
}

func (s *portPool) isAvailable() bool { return s.link != nil }

// draw returns a new port, or at the bound each open one in turn, for
// portLinger. It returns zero if there is none.
func (s *portPool) draw(now clock.Instant) uint16 {
	if s.link != nil && len(s.open) < maxSparePorts {
		number, err := s.link.OpenPort()
		if err == nil {
			s.open = append(s.open, sparePort{number: number})
			s.linger(now, &s.open[len(s.open)-1])
			return number
		}
		if errors.Is(err, errors.ErrUnsupported) {
			s.link = nil
		}
	}
	if len(s.open) == 0 {
		return 0
	}
	s.turn = (s.turn + 1) % len(s.open)
	s.linger(now, &s.open[s.turn])
	return s.open[s.turn].number
}

func (s *portPool) linger(now clock.Instant, p *sparePort) {
	p.until = now.Add(portLinger)
	if s.closeAt == 0 {
		s.closeAt = p.until
	}
}

func (s *portPool) find(number uint16) *sparePort {
	for i := range s.open {
		if s.open[i].number == number {
			return &s.open[i]
		}
	}
	return nil
}

// hold keeps a port open until release. It returns the port, or zero, which is
// the link's own, if that has closed.
func (s *portPool) hold(number uint16) uint16 {
	p := s.find(number)
	if p == nil {
		return 0
	}
	p.holders++
	return number
}

func (s *portPool) release(now clock.Instant, number uint16) {
	if p := s.find(number); p != nil {
		p.holders--
		s.linger(now, p)
	}
}

// expire closes the ports that have lapsed.
func (s *portPool) expire(now clock.Instant) {
	if !due(s.closeAt, now) {
		return
	}
	lapsed := func(p sparePort) bool { return p.holders == 0 && p.until <= now }
	s.closeAt = 0
	for _, p := range s.open {
		switch {
		case lapsed(p):
			s.link.ClosePort(p.number)
		case p.holders == 0 && (s.closeAt == 0 || p.until < s.closeAt):
			s.closeAt = p.until
		}
	}
	s.open = slices.DeleteFunc(s.open, lapsed)
}

// drawWait returns the time between a search's draws, after so many. Twelve fit
// in the first 100 ms. If none of those works, the peer is most likely not there.
func drawWait(draws int, longest time.Duration) time.Duration {
	const first, perDoubling, quick = 4 * time.Millisecond, 4, 12
	doublings := min(draws, quick)/perDoubling + max(draws-quick, 0)
	return backOff(first, min(doublings, 16), longest)
}
