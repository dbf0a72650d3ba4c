package mux

import (
	"testing"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
)

const testWindow = 64 << 10

// An end is one side of a session, whose packets the test carries.
type end struct {
	Set
	t        testing.TB
	engine   Engine
	peer     *end
	accepted []*Stream
	onAccept func(*Stream) Owner
}

func (e *end) Accept(s *Stream) Owner {
	e.accepted = append(e.accepted, s)
	if e.onAccept != nil {
		return e.onAccept(s)
	}
	return nil
}

func newPair(t testing.TB) (a, b *end) {
	a, b = &end{t: t}, &end{t: t}
	a.peer, b.peer = b, a
	for _, e := range []*end{a, b} {
		e.engine = Engine{Rules: Rules{OpenerWindow: testWindow, AcceptorWindow: testWindow}, Budget: new(Budget), Now: clock.Now}
		e.Init(&e.engine, func() {}, e)
	}
	return a, b
}

type packet struct {
	from   *end
	sent   Sent
	frames wire.Frames
}

// send returns the next packet of up to size bytes, or nil.
func (e *end) send(size int) *packet {
	e.Admit()
	if !e.HasFrames() {
		return nil
	}
	p := &packet{from: e}
	b, _, _ := e.Append(make([]byte, 0, size), &p.sent)
	if err := p.frames.Parse(b); err != nil || len(b) == 0 {
		e.t.Fatalf("it built the packet %x: %v", b, err)
	}
	return p
}

func (p *packet) arrive() {
	if err := p.from.peer.Receive(&p.frames); err != nil {
		p.from.t.Fatal(err)
	}
}

func (p *packet) ack() {
	p.from.OnAcked(&p.sent, 0, 1)
	p.from.engine.Notify()
}

func (p *packet) lose() {
	p.from.Resend(&p.sent, 0, 1)
	p.from.Release(&p.sent)
}

// settle carries packets both ways, with no fault, until there are none.
func (e *end) settle() {
	for moved := true; moved; {
		moved = false
		for _, from := range []*end{e, e.peer} {
			for p := from.send(1400); p != nil; p = from.send(1400) {
				p.arrive()
				p.ack()
				moved = true
			}
			from.engine.Notify()
		}
	}
}
