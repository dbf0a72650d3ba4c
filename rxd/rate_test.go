package rxd_test

import (
	"context"
	"testing"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// A ratePair is two endpoints on loopback that one goroutine drives, so that
// the time of an exchange is the work of both ends and no waiting.
type ratePair struct {
	b                *testing.B
	sender, receiver *rxd.Endpoint
	to, from         av.Addr
	entries          [256]cq.Entry
}

func newRatePair(b *testing.B) *ratePair {
	open := func() *rxd.Endpoint {
		e, err := rxd.Open(rxd.Config{Addr: "127.0.0.1:0", ManualProgress: true})
		if err != nil {
			b.Fatal(err)
		}
		b.Cleanup(func() { e.Close() })
		return e
	}
	insert := func(e, peer *rxd.Endpoint) av.Addr {
		h, err := e.AV().Insert(peer.LocalAddr())
		if err != nil {
			b.Fatal(err)
		}
		return h
	}
	p := &ratePair{b: b, sender: open(), receiver: open()}
	p.to, p.from = insert(p.sender, p.receiver), insert(p.receiver, p.sender)
	p.exchange([]rxd.Op{{Kind: rxd.OpSend, Peer: p.to}}, []rxd.Op{{Kind: rxd.OpRecv}})
	return p
}

func (p *ratePair) post(e *rxd.Endpoint, ops ...rxd.Op) {
	if _, err := e.Post(ops...); err != nil {
		p.b.Fatal(err)
	}
}

func (p *ratePair) read(e *rxd.Endpoint) int {
	n := e.RxCQ().Read(p.entries[:])
	for i := range n {
		if err := p.entries[i].Err; err != nil {
			p.b.Fatal(err)
		}
	}
	return n
}

func (p *ratePair) exchange(sends, receives []rxd.Op) {
	p.post(p.receiver, receives...)
	p.post(p.sender, sends...)
	for left := len(sends) + len(receives); left > 0; {
		left -= p.read(p.receiver) + p.read(p.sender)
	}
}

// BenchmarkSmallMessages gives the cost of a 64-byte message among many.
func BenchmarkSmallMessages(b *testing.B) {
	const batch = 256
	for _, c := range []struct {
		name                  string
		flags                 rxd.Flags
		tagStep               uint64
		named, needingRequest bool
	}{
		{name: "plain"},
		{name: "tagged", flags: rxd.Tagged},
		{name: "tag-per-message", flags: rxd.Tagged, tagStep: 1},
		{name: "named", named: true},
		{name: "with-counter", needingRequest: true},
	} {
		b.Run(c.name, func(b *testing.B) {
			p := newRatePair(b)
			var counter cq.Counter
			sends, receives := make([]rxd.Op, batch), make([]rxd.Op, batch)
			for i := range sends {
				tag := uint64(i) * c.tagStep
				sends[i] = rxd.Op{Kind: rxd.OpSend, Flags: c.flags, Tag: tag, Peer: p.to, Buf: make([]byte, 64)}
				receives[i] = rxd.Op{Kind: rxd.OpRecv, Flags: c.flags, Tag: tag, Buf: make([]byte, 64)}
				if c.named {
					receives[i].Peer = p.from
				}
				if c.needingRequest {
					sends[i].Counter, receives[i].Counter = &counter, &counter
				}
			}
			b.ReportAllocs()
			b.ResetTimer()
			for n := 0; n < b.N; n += batch {
				p.exchange(sends, receives)
			}
		})
	}
}

// BenchmarkLoneMessage sets Do beside Post. Do runs one operation at a time, so
// both pay for a packet and its ack with each message.
func BenchmarkLoneMessage(b *testing.B) {
	for _, name := range []string{"Post", "Do"} {
		b.Run(name, func(b *testing.B) {
			p := newRatePair(b)
			send := rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.Inject | rxd.Silent, Peer: p.to, Buf: make([]byte, 64)}
			receive := rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Peer: p.from, Buf: make([]byte, 64)}
			b.ReportAllocs()
			for b.Loop() {
				send.Tag++
				receive.Tag++
				p.post(p.sender, send)
				if name == "Post" {
					p.post(p.receiver, receive)
					for p.read(p.receiver) == 0 {
						p.read(p.sender)
					}
				} else if _, err := p.receiver.Do(context.Background(), receive); err != nil {
					b.Fatal(err)
				}
				p.read(p.sender)
			}
		})
	}
}
