package routes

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

// Ports holds the spare ports of all of an endpoint's sessions.
type Ports struct {
	Link    udpx.PortOpener // nil if there are no ports to be had
	CloseAt clock.Instant   // when Expire has work; zero: no port will lapse

	open   []sparePort
	turn   int           // the last that was shared
	paidTo clock.Instant // see drawCost
}

type sparePort struct {
	number  uint16
	holders int
	until   clock.Instant // it stays open this long in any case
}

// Draw returns a new port, or at the bound each open one in turn, for
// portLinger. It returns zero if there is none.
func (s *Ports) Draw(now clock.Instant) uint16 { return s.DrawAmong(now, maxSparePorts) }

// DrawAmong is Draw with another bound.
func (s *Ports) DrawAmong(now clock.Instant, bound int) uint16 {
	if s.Link != nil && len(s.open) < bound {
		number, err := s.Link.OpenPort()
		if err == nil {
			s.open = append(s.open, sparePort{number: number})
			s.linger(now, &s.open[len(s.open)-1])
			return number
		}
		if errors.Is(err, errors.ErrUnsupported) && len(s.open) == 0 { // Those that are open need the link to close them.
			s.Link = nil
		}
	}
	if len(s.open) == 0 {
		return 0
	}
	s.turn = (s.turn + 1) % len(s.open)
	s.linger(now, &s.open[s.turn])
	return s.open[s.turn].number
}

func (s *Ports) linger(now clock.Instant, p *sparePort) {
	p.until = now.Add(portLinger)
	if s.CloseAt == 0 {
		s.CloseAt = p.until
	}
}

func (s *Ports) find(number uint16) *sparePort {
	for i := range s.open {
		if s.open[i].number == number {
			return &s.open[i]
		}
	}
	return nil
}

// Hold keeps a port open until Release. It returns the port, or zero, which is
// the link's own, if that has closed.
func (s *Ports) Hold(number uint16) uint16 {
	p := s.find(number)
	if p == nil {
		return 0
	}
	p.holders++
	return number
}

// Release undoes a Hold.
func (s *Ports) Release(now clock.Instant, number uint16) {
	if p := s.find(number); p != nil {
		p.holders--
		s.linger(now, p)
	}
}

// Expire closes the ports that have lapsed.
func (s *Ports) Expire(now clock.Instant) {
	if s.CloseAt == 0 || now < s.CloseAt {
		return
	}
	lapsed := func(p sparePort) bool { return p.holders == 0 && p.until <= now }
	s.CloseAt = 0
	for _, p := range s.open {
		switch {
		case lapsed(p):
			s.Link.ClosePort(p.number)
		case p.holders == 0 && (s.CloseAt == 0 || p.until < s.CloseAt):
			s.CloseAt = p.until
		}
	}
	s.open = slices.DeleteFunc(s.open, lapsed)
}
