package mux

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/udpfab/udpfab/internal/wire"
)

// A party is the owner of one side of a stream, and knows what the other has done.
type party struct {
	t      *testing.T
	stream *Stream // nil once it is done
	other  *party

	written, read []byte
	posted        []byte
	ended, closed bool // its writing; both directions
	cut           bool // it has aborted, or closed with bytes unread
	undelivered   uint64
}

func (p *party) Changed() {
	if p.stream.Done() {
		p.undelivered = p.stream.Undelivered()
		p.stream = nil
	}
}

func (p *party) act(r *rand.Rand) {
	s, size := p.stream, 1+r.IntN(1<<r.IntN(17))
	switch choice := r.IntN(100); {
	case choice < 40 && !p.ended:
		data := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{byte(r.Uint32())}).Read(data)
		p.written = append(p.written, data...)
		if r.IntN(2) == 0 {
			s.Lend(data)
		} else {
			s.Write(slices.Clone(data))
		}
	case choice < 75:
		p.take(size)
	case choice < 94:
		p.take(0)
		p.posted = make([]byte, size)
		s.Post(p.posted)
	case choice < 97:
		p.ended = true
		s.CloseWrite()
	default:
		p.close(choice == 99)
	}
}

// take reads up to size bytes after those of a posted buffer, and checks all that it has seen.
func (p *party) take(size int) {
	buf, before := make([]byte, size), len(p.read)
	p.read = append(p.read, p.posted[:p.stream.Unpost()]...)
	p.read = append(p.read, buf[:p.stream.Read(buf)]...)
	if p.other == nil {
		return
	}
	if len(p.read) > len(p.other.written) || !bytes.Equal(p.read[before:], p.other.written[before:len(p.read)]) {
		p.t.Fatal("it read bytes that were not written")
	}
	switch err := p.stream.ReadErr(); {
	case err == nil || p.stream.Readable() > 0:
	case errors.Is(err, io.EOF):
		if !p.other.ended || len(p.read) != len(p.other.written) {
			p.t.Fatalf("EOF after %d of %d bytes", len(p.read), len(p.other.written))
		}
	case !p.other.cut:
		p.t.Fatalf("%v, although the peer has not reset the stream", err)
	}
}

func (p *party) close(abort bool) {
	p.take(0)
	p.closed = true
	p.cut = abort || p.stream.in.hasUnread()
	p.ended = p.ended || !p.cut
	if abort {
		p.stream.Abort(wire.CloseReset)
	} else {
		p.stream.Close()
	}
}

// TestRandomPrograms runs streams in both directions over a network that loses,
// repeats and reorders packets, and that loses acks.
func TestRandomPrograms(t *testing.T) {
	for seed := range uint64(150) {
		runRandomProgram(t, rand.New(rand.NewPCG(seed, 0)))
		if t.Failed() {
			t.Fatalf("seed %d", seed)
		}
	}
}

func runRandomProgram(t *testing.T, r *rand.Rand) {
	a, b := newPair(t)
	var parties []*party
	var flying []*packet
	for _, e := range []*end{a, b} {
		e.onAccept = func(s *Stream) Owner {
			opener := e.peer.byID.Get(s.id.Mirror())
			if opener == nil { // A late copy of a packet cannot be the first of its stream.
				t.Fatal("a stream was accepted after its opener had forgotten it")
			}
			p := &party{t: t, stream: s, other: opener.Owner.(*party)}
			p.other.other = p
			parties = append(parties, p)
			return p
		}
	}
	for range 600 {
		e := []*end{a, b}[r.IntN(2)]
		switch choice := r.IntN(100); {
		case choice < 3 || len(parties) == 0:
			p := &party{t: t}
			p.stream = e.Open(p)
			parties = append(parties, p)
		case choice < 35:
			if p := parties[r.IntN(len(parties))]; !p.closed {
				p.act(r)
			}
		case choice < 65:
			if p := e.send(minFrameRoom + r.IntN(1<<r.IntN(16))); p != nil {
				flying = append(flying, p)
			}
		case len(flying) > 0:
			i := r.IntN(len(flying))
			if meetFate(flying[i], r) {
				flying = slices.Delete(flying, i, i+1)
			}
		}
		a.engine.Notify()
		b.engine.Notify()
	}
	for _, p := range flying {
		p.lose()
	}
	finish(t, a, &parties)
}

// meetFate reports whether the sender has settled the packet.
func meetFate(p *packet, r *rand.Rand) bool {
	switch r.IntN(8) {
	case 0:
		p.lose()
	case 1:
		p.arrive()
		p.lose()
	case 2:
		p.arrive()
		return false
	case 3:
		p.from.Resend(&p.sent, 0, 1) // a probe
		return false
	default:
		p.arrive()
		p.ack()
	}
	return true
}

// finish has every party read all there is and close, and checks that nothing is lost or left.
func finish(t *testing.T, a *end, parties *[]*party) {
	for moved := true; moved; {
		a.settle()
		moved = false
		for _, p := range *parties {
			if !p.closed {
				before := len(p.read)
				p.take(MaxWindow >> 8)
				moved = moved || len(p.read) > before
			}
		}
	}
	for _, p := range *parties {
		if o := p.other; o != nil && !p.closed && !o.cut && len(p.read) != len(o.written) {
			t.Errorf("a reader got %d of %d bytes", len(p.read), len(o.written))
		}
	}
	for i := 0; i < len(*parties); i++ {
		if p := (*parties)[i]; !p.closed {
			p.close(false)
			a.settle()
		}
	}
	for _, p := range *parties {
		if p.stream != nil {
			t.Fatal("a stream that both sides have closed is not done")
		}
		if o := p.other; o != nil && p.undelivered > uint64(len(p.written)-len(o.read)) && !p.cut {
			t.Errorf("%d of %d bytes count as undelivered, and %d were read", p.undelivered, len(p.written), len(o.read))
		}
	}
	for _, e := range []*end{a, a.peer} {
		if wait := &e.engine.ReaderWait; wait.Read(1) != wait.Read(2) {
			t.Error("the wait for a reader goes on after the last stream")
		}
		if e.Len() != 0 || e.BusyStreams() != 0 || e.byID.Len() != 0 || e.theirs != 0 || len(e.seen.Above) != 0 || e.engine.Budget.used.Load() != 0 {
			t.Errorf("something is left: %+v", &e.Set)
		}
	}
}
