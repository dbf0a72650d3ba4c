package stream

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// A puppet is a bare endpoint with which a test plays the dialling side of a trunk.
type puppet struct {
	t      *testing.T
	ctx    context.Context
	ep     *rxd.Endpoint
	to     av.Addr
	id     uint64
	number uint32
}

func newPuppet(t *testing.T, server *Transport, cfg rxd.Config) *puppet {
	cfg.Addr = "127.0.0.1:0"
	ep := must(rxd.Open(cfg))
	t.Cleanup(func() { _ = ep.Close() })
	return &puppet{t: t, ctx: patient(t), ep: ep, to: must(ep.AV().Insert(server.Endpoint().LocalAddr())), id: 0x1234}
}

func (p *puppet) hello(version uint64) {
	must(p.ep.Do(p.ctx, rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.HasData, Peer: p.to, Tag: helloTag, Data: version<<56 | p.id}))
}

func (p *puppet) sendRaw(b []byte) {
	must(p.ep.Do(p.ctx, rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: p.to, Tag: p.id, Buf: b}))
}

func encode(number uint32, frames ...frame) []byte {
	b := appendMessageHeader(nil, number)
	for _, f := range frames {
		b = f.appendTo(b)
	}
	return b
}

func (p *puppet) send(frames ...frame) {
	p.sendRaw(encode(p.number, frames...))
	p.number++
}

func (p *puppet) next() (message []byte, data uint64) {
	e := must(p.ep.Do(p.ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Alloc, Tag: p.id | 1}))
	return e.Buf, e.Data
}

func (p *puppet) wantReset(why resetReason) {
	p.t.Helper()
	message, got := p.next()
	for len(message) > 0 {
		message, got = p.next()
	}
	if resetReason(got) != why {
		p.t.Fatalf("reset because %q, want %q", resetReason(got), why)
	}
}

// connect opens a trunk and connection 1, and returns the server's end.
func (p *puppet) connect(ln net.Listener) net.Conn {
	p.hello(version)
	p.send(frame{kind: frameOpen, conn: 1})
	return must(ln.Accept())
}

func dataFrame(b []byte) frame {
	return frame{kind: frameData, conn: 1, value: uint32(len(b)), data: b}
}

// TestVersionOneBytes pins the format of docs/stream.md. Never change these bytes.
func TestVersionOneBytes(t *testing.T) {
	r := newRig(t, rxd.Config{})
	p := newPuppet(t, r.server, rxd.Config{})
	unhex := func(s string) []byte { return must(hex.DecodeString(strings.ReplaceAll(s, " ", ""))) }
	want := func(s string) {
		t.Helper()
		if got, _ := p.next(); !bytes.Equal(got, unhex(s)) {
			t.Fatalf("got %x, want %s", got, s)
		}
	}
	must(p.ep.Do(p.ctx, rxd.Op{
		Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.HasData, Peer: p.to, Tag: 0x7564706661627374, Data: 0x01000000_00001234,
	}))
	p.sendRaw(unhex("00000000 01 07000000 00000000"))
	want("00000000 02 07000000 00000000")
	c := must(r.ln.Accept()).(*Conn)
	p.sendRaw(unhex("01000000 04 07000000 02000000 6869  05 07000000 01000000  06 07000000 00000000  07 07000000 00000000"))
	if got := must(io.ReadAll(c)); string(got) != "hi" || locked(c, func() int { return c.credit }) != 256<<10+1 {
		t.Errorf("read %q with a credit of %d, want hi and one more than the first window", got, c.credit)
	}
	must(c.Write([]byte("ho")))
	want("01000000 04 07000000 02000000 686f")
	check(t, c.Close())
	want("02000000 08 07000000 00000000")

	p.sendRaw(unhex("02000000 01 08000000 00000000"))
	want("03000000 02 08000000 00000000")
	check(t, r.ln.Close())
	want("04000000 09 08000000 00000000")
	p.sendRaw(unhex("03000000 01 09000000 00000000"))
	want("05000000 03 09000000 01000000")
	p.sendRaw(unhex("04000000 0a 00000000 00000000"))
	eventually(t, "the trunk has ended", func() bool { return len(r.server.allTrunks()) == 0 })
}

func TestMessagesArePutInOrder(t *testing.T) {
	r := newRig(t, rxd.Config{})
	p := newPuppet(t, r.server, rxd.Config{})
	c := p.connect(r.ln)
	p.sendRaw(encode(3, dataFrame([]byte("c")), frame{kind: frameClose, conn: 1}))
	p.sendRaw(encode(2, dataFrame([]byte("b"))))
	p.sendRaw(encode(1, dataFrame([]byte("a"))))
	if got := must(io.ReadAll(c)); string(got) != "abc" {
		t.Errorf("read %q, want abc", got)
	}
}

func TestViolationsEndOnlyTheirTrunk(t *testing.T) {
	r := newRig(t, rxd.Config{})
	healthy, healthyServer := r.connect(t)
	for want, misbehave := range map[string]func(*puppet){
		"message is cut short": func(p *puppet) { p.sendRaw([]byte{1}) },
		"frame is cut short":   func(p *puppet) { p.sendRaw(encode(1, dataFrame(nil))[:8]) },
		"unknown kind":         func(p *puppet) { p.send(frame{kind: 99}) },
		"4294967295 bytes":     func(p *puppet) { p.send(frame{kind: frameData, conn: 1, value: 1<<32 - 1}) },
		"message beyond":       func(p *puppet) { p.sendRaw(make([]byte, 1<<20)) },
		"not its to open":      func(p *puppet) { p.send(frame{kind: frameOpen, conn: 1}) },
		"first and once":       func(p *puppet) { p.send(frame{kind: frameAccept, conn: 1}) },
		"window beyond":        func(p *puppet) { p.send(frame{kind: frameWindow, conn: 1, value: 1<<32 - 1}) },
		"after the end":        func(p *puppet) { p.send(frame{kind: frameCloseWrite, conn: 1}, dataFrame([]byte{1})) },
		"than the window allows": func(p *puppet) {
			for range firstWindow/(32<<10) + 1 {
				p.send(frame{kind: frameBlocked, conn: 1}, dataFrame(make([]byte, 32<<10)))
			}
		},
		"message is missing": func(p *puppet) {
			p.number++
			for range maxEarly + 1 {
				p.send(dataFrame([]byte{1}))
			}
		},
	} {
		t.Run(want, func(t *testing.T) {
			p := newPuppet(t, r.server, rxd.Config{})
			p.id += uint64(len(want))<<16 + uint64(p.ep.LocalAddr().Port())<<32
			c := p.connect(r.ln)
			misbehave(p)
			p.wantReset(resetViolation)
			err := writeError(c)
			wantOpError(t, err, "write", false, syscall.ECONNRESET)
			if !strings.Contains(err.Error(), want) {
				t.Errorf("got %q, want it to say %q", err, want)
			}
			transfer(t, healthy, healthyServer, []byte("unharmed"))
		})
	}
}

func TestHellosThatAreRefused(t *testing.T) {
	r := newRig(t, rxd.Config{})
	p := newPuppet(t, r.server, rxd.Config{})
	p.hello(version + 1)
	p.wantReset(resetVersion)
	for range maxTrunks + 1 {
		p.id += 2
		p.hello(version)
	}
	p.wantReset(resetTrunks)
	r.connect(t)
}

func TestDialIsToldOfAnotherVersion(t *testing.T) {
	client := open(t, rxd.Config{})
	server := newPuppet(t, client, rxd.Config{})
	go func() {
		hello := must(server.ep.Do(server.ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: helloTag}))
		_, _ = server.ep.Post(rxd.Op{
			Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.HasData, Peer: hello.Peer, Tag: hello.Data&idMask | 1, Data: 2,
		})
	}()
	wantOpError(t, dialError(patient(t), client, server.ep.LocalAddr().String()), "dial", false, syscall.ECONNREFUSED, resetVersion)
}

func TestStrayMessagesAreDiscarded(t *testing.T) {
	t.Parallel()
	r := newRig(t, rxd.Config{})
	p := newPuppet(t, r.server, rxd.Config{})
	check(t, p.ep.Send(p.ctx, p.to, []byte("untagged")))
	for range 100 {
		p.send(dataFrame([]byte("of no trunk")))
	}
	p.wantReset(resetUnknown)
	eventually(t, "the server holds no message", func() bool { return r.server.Endpoint().Stats().Unexpected == 0 })
}

// TestAStalledSenderHoldsUpNoOther has a peer announce messages and never send them.
func TestAStalledSenderHoldsUpNoOther(t *testing.T) {
	r := newRig(t, rxd.Config{PeerTimeout: never})
	p := newPuppet(t, r.server, rxd.Config{ManualProgress: true, EagerLimit: 100})
	p.connect(r.ln)
	p.next()
	for i := range 100 {
		tag := []uint64{p.id, helloTag}[i%2]
		must(p.ep.Post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: p.to, Tag: tag, Buf: make([]byte, maxMessage)}))
	}
	eventually(t, "the announcements have come", func() bool { return r.server.Endpoint().Stats().Unexpected > 0 })
	client, server := r.connect(t)
	transfer(t, client, server, randomBytes(1, 1<<20))
}

func TestAnswersThatAreNeverTakenAreBounded(t *testing.T) {
	server := open(t, rxd.Config{})
	p := newPuppet(t, server, rxd.Config{MaxUnexpected: 1})
	p.hello(version)
	opens := make([]frame, maxMessage/frameHeaderLen-1)
	for i := range opens {
		opens[i] = frame{kind: frameOpen, conn: uint32(i)}
	}
	p.send(opens...)
	eventually(t, "the trunk is open", func() bool { return len(server.allTrunks()) == 1 })
	for len(server.allTrunks()) == 1 {
		if int(p.number) > 2*maxUnsent/maxMessage {
			t.Fatalf("the server keeps its answers to %d full messages", p.number)
		}
		p.send(opens...)
		eventually(t, "the server has caught up", func() bool { return server.Endpoint().Stats().Unexpected == 0 })
	}
}

// TestWritesToAStalledPeerAreBounded has a peer open its window wide and take nothing.
func TestWritesToAStalledPeerAreBounded(t *testing.T) {
	r := newRig(t, rxd.Config{})
	p := newPuppet(t, r.server, rxd.Config{MaxUnexpected: 1})
	bulk := p.connect(r.ln).(*Conn)
	p.send(frame{kind: frameWindow, conn: 1, value: maxWindow - firstWindow}, frame{kind: frameOpen, conn: 2})
	small := must(r.ln.Accept())

	written := make(chan int)
	go func() {
		n, _ := bulk.Write(make([]byte, maxWindow))
		written <- n
	}()
	eventually(t, "the writer waits for room", func() bool {
		return locked(bulk, func() bool { return bulk.inLine && bulk.trunk.outbox.inFlight >= bulk.trunk.outbox.limit })
	})
	check(t, small.SetDeadline(time.Now().Add(patience)))
	check(t, writeError(small))
	check(t, bulk.Close())
	if n := <-written; n > 4*minInFlight {
		t.Errorf("%d bytes were taken for a peer that takes none", n)
	}
}

// TestShutdownOverlooksWhatThePeerDoesNotWant has both sides close at once. The
// peer goes before it has our bytes, which its program would not have read.
func TestShutdownOverlooksWhatThePeerDoesNotWant(t *testing.T) {
	for _, peerCloses := range []bool{true, false} {
		// The bytes go by rendezvous, and so wait for a receive that never comes.
		r := newRig(t, rxd.Config{EagerLimit: 100})
		p := newPuppet(t, r.server, rxd.Config{})
		c := p.connect(r.ln).(*Conn)
		must(c.Write(make([]byte, 2*maxInjected)))
		result := make(chan error)
		go func() { result <- r.server.Shutdown(p.ctx) }()
		eventually(t, "the connection has closed", func() bool { return locked(c, func() bool { return c.closed }) })
		if peerCloses {
			p.send(frame{kind: frameClose, conn: 1})
		}
		check(t, p.ep.Close())
		if err := <-result; (err == nil) != peerCloses {
			t.Errorf("the peer closed: %v, and Shutdown returned %v", peerCloses, err)
		}
	}
}

// FuzzMessage gives a message to a trunk that has one open connection and one
// dial, and checks the parser against the encoder.
func FuzzMessage(f *testing.F) {
	f.Add(false, encode(0, frame{kind: frameOpen, conn: 3}, dataFrame([]byte("hello")), frame{kind: frameClose, conn: 1}))
	f.Add(true, encode(0, frame{kind: frameAccept, conn: 2}, frame{kind: frameWindow, conn: 2, value: 9}, frame{kind: frameEnd}))
	f.Add(true, encode(0, frame{kind: frameRefuse, conn: 2, value: 1}, frame{kind: frameBlocked, conn: 1}, frame{kind: frameDrop, conn: 1}))
	f.Add(false, encode(0, dataFrame(make([]byte, minBuffer-20))))
	f.Fuzz(func(t *testing.T, dialled bool, input []byte) {
		if len(input) > maxMessage {
			return
		}
		b := newBuffer(len(input))
		b.bytes = append(b.bytes, input...)
		number, frames, err := parseMessageHeader(b.bytes)
		if err != nil {
			return
		}
		var parsed []frame
		var written []byte // to connection 1
		for rest := input[messageHeaderLen:]; len(rest) > 0; {
			var f frame
			f, rest, err = parseFrame(rest)
			if err != nil {
				break
			}
			parsed = append(parsed, f)
			if f.conn == 1 {
				written = append(written, f.data...)
			}
		}
		if again := encode(number, parsed...); !bytes.HasPrefix(input, again) || err == nil && len(again) != len(input) {
			t.Fatalf("parsed as %x", again)
		}

		k := &trunk{transport: &Transport{endpoint: new(rxd.Endpoint)}, conns: make(map[uint32]*Conn)}
		k.transport.listener.Store(&listener{queue: make(chan *Conn, 2)})
		c := newConn(k, 1)
		k.conns[1] = c
		if dialled {
			k.tag, k.dials, k.conns[2] = 1, 1, newConn(k, 2)
			k.conns[2].answer = make(chan error, 1)
		}
		err = k.deliver(message{number, frames, b})
		if _, broke := errors.AsType[violation](err); err != nil && !broke && !errors.Is(err, errTrunkEnded) {
			t.Fatalf("an error of an unknown kind: %v", err)
		}
		got := make([]byte, len(input))
		got = got[:c.inbox.take(got)]
		if !bytes.HasPrefix(written, got) || c.credit > maxWindow || c.window.size != firstWindow || k.dials < 0 {
			t.Fatalf("read %x of %x, with a credit of %d, a window of %d and %d dials", got, written, c.credit, c.window.size, k.dials)
		}
	})
}
