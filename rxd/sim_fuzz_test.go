package rxd_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/wiretest"
	"github.com/udpfab/udpfab/rxd"
)

// The input of FuzzSession is steps: a byte for one of these, a length byte, and
// that many bytes. The low bits of the first byte choose; the rest vary it.
const (
	fuzzDatagram = iota // the bytes, as they are
	fuzzTyped           // the body of a packet of any type, for the session
	fuzzFrames          // the body of the next Data packet
	fuzzRequests        // the next bytes of the request lane
	fuzzControl         // the next bytes of the control lane
	fuzzAck             // ack all that the endpoint has sent
	fuzzWait
	fuzzCancel
	fuzzKinds
)

// fuzzKey is that of the golden examples.
const fuzzKey = 0x2827262524232221

// A fuzzedPeer takes over an open session from an endpoint that has crashed.
type fuzzedPeer struct {
	victim  *simNode
	from    sim.Datagram
	next    wire.Header
	offsets [2]uint64 // of its lanes
	heard   uint64    // one more than the victim's highest number
}

// overhear follows the session, as its real peer still has it and afterwards.
func (p *fuzzedPeer) overhear(d *sim.Datagram) bool {
	var f wire.Frames
	switch h := simHeader(d); {
	case h.Type != wire.TypeData:
	case f.Parse(d.Data[wire.HeaderLen:]) != nil:
		p.victim.net.t.Fatalf("an endpoint sent the malformed packet %x", d.Data)
	case d.To == p.from.From && h.Path == 0:
		p.heard = h.Number + 1
	case d.From == p.from.From:
		p.next = wire.Header{Session: h.Session, Number: h.Number + 1}
		if f.Has&wire.HasRequests != 0 {
			p.offsets[wire.Requests] = f.Requests.Offset + uint64(f.Requests.Len)
		}
	}
	return true
}

func (p *fuzzedPeer) step(what byte, b []byte) {
	h, variant := p.next, what/fuzzKinds
	switch kind := what % fuzzKinds; kind {
	case fuzzTyped:
		h.Type, h.Path = wire.Type(variant&7), variant>>3
	case fuzzRequests, fuzzControl:
		lane := wire.Stream(kind - fuzzRequests)
		n, at := len(b), p.offsets[lane]
		if variant < 16 {
			p.offsets[lane] += uint64(n)
		} else {
			at += uint64(variant - 16) // ahead of a gap
		}
		b = append(wire.AppendChunk(nil, lane, false, 0, at), b...)
		wire.FinishChunk(b, lane, 0, n)
	case fuzzAck:
		lo := min(p.heard-1, uint64(variant))
		b = (&wire.Ack{Ranges: []wire.Range{{Lo: lo, Hi: p.heard}}, Window: 1 << 20}).Append(nil, 100)
	case fuzzWait:
		p.victim.net.Run(time.Microsecond << (variant % 24))
		return
	case fuzzCancel:
		p.victim.Cancel(uint64(variant))
		return
	}
	d := p.from
	d.Data = b
	if what%fuzzKinds != fuzzDatagram {
		d.Data = h.Append(nil, b)
		p.next.Number++
	}
	p.victim.net.Inject(d)
	p.victim.net.Run(2 * time.Microsecond)
}

func fuzzStep(kind byte, parts ...[]byte) []byte {
	b := slices.Concat(parts...)
	return append([]byte{kind, byte(len(b))}, b...)
}

// FuzzSession has a peer with an open session send anything, while operations of
// every kind wait on it. Each must end once, no byte outside a buffer may change,
// another peer must carry on, and nothing may be left in the end.
func FuzzSession(f *testing.F) {
	examples := wiretest.Vectors(f, "../internal/wire/testdata/vectors.txt")
	for _, b := range examples {
		f.Add(slices.Concat(fuzzStep(fuzzDatagram, b), fuzzStep(fuzzFrames, b), fuzzStep(fuzzControl, b)))
		f.Add(slices.Concat(fuzzStep(fuzzRequests, b, make([]byte, 16)), fuzzStep(fuzzAck)))
	}
	record := func(kind wire.Kind, id, length uint64, payload int) []byte {
		op := wire.Op{Kind: kind, Len: length, Spans: []wire.Span{{Key: fuzzKey, Len: length}}}
		return append(op.Append(nil, id, wire.OK, uint64(payload)), make([]byte, payload)...)
	}
	body := func(stream wire.Stream, id uint64) []byte {
		return append(binary.LittleEndian.AppendUint16([]byte{0x10 | byte(stream), 0, byte(id)}, 100), make([]byte, 100)...)
	}
	for id := range uint64(80) { // the victim's records lie at some of these
		f.Add(slices.Concat(
			fuzzStep(fuzzRequests, record(wire.Announce, 0, 100, 0), record(wire.Read, 0, 5000, 0), record(wire.Write, 0, 20, 10)),
			fuzzStep(fuzzControl, record(wire.Grant, id, 10, 0)),
			fuzzStep(fuzzFrames, body(wire.MessageBody, id)), fuzzStep(fuzzFrames, body(wire.ReadBody, id)),
			fuzzStep(fuzzAck), fuzzStep(fuzzControl, record(wire.Reply, id, 0, int(id%2*8))),
			fuzzStep(fuzzRequests, record(wire.Abort, id, 0, 0), record(wire.More, 0, 0, 10)),
		))
	}

	f.Fuzz(func(t *testing.T, input []byte) {
		n := newSimNet(t)
		victim, peer, bystander := n.open(rxd.Config{EagerLimit: 100, MaxMessage: 1 << 16}), n.open(rxd.Config{}), n.open(rxd.Config{})
		p := &fuzzedPeer{victim: victim, from: sim.Datagram{From: peer.LocalAddr(), To: victim.LocalAddr()}}
		n.Hook = p.overhear
		peer.delivers(victim, 1)
		bystander.delivers(victim, 1)
		peer.crash()

		// Every buffer is cut from one arena, with a fence after it.
		const fence = 0xee
		arena, fences := bytes.Repeat([]byte{fence}, 32<<10), [][]byte{}
		cut := func(size int) (b []byte) {
			b, fences, arena = arena[:size], append(fences, arena[size:size+8]), arena[size+8:]
			return b
		}
		if _, err := victim.RegisterKey(cut(8192), rxd.RemoteRead|rxd.RemoteWrite, fuzzKey); err != nil {
			t.Fatal(err)
		}
		to := victim.handle(peer)
		ops := []rxd.Op{
			{Kind: rxd.OpSend, Buf: cut(200)},
			{Kind: rxd.OpSend, Buf: cut(8), Flags: rxd.DeliveryComplete},
			{Kind: rxd.OpWrite, Buf: cut(8)},
			{Kind: rxd.OpFetch, Datatype: rxd.Uint64, AtomicOp: rxd.AtomicRead, Result: cut(8)},
			{Kind: rxd.OpRead, Buf: cut(5000)},
			{Kind: rxd.OpSend, Buf: cut(8)},
			{Kind: rxd.OpRecv, Buf: cut(56)},
			{Kind: rxd.OpRecv, Buf: cut(400), Flags: rxd.MultiRecv},
			{Kind: rxd.OpRecv, Flags: rxd.Alloc | rxd.Tagged, Ignore: ^uint64(0)},
		}
		for i, op := range ops {
			op.ID, op.Peer = uint64(i), to
			victim.post(op)
		}

		for len(input) >= 2 {
			size := min(int(input[1]), len(input)-2)
			p.step(input[0], input[2:][:size])
			input = input[2+size:]
		}

		n.Run(10 * simTimeout)
		ended := make([]int, len(ops))
		for _, e := range victim.poll() {
			if e.Flags&(cq.More|cq.Remote) == 0 {
				ended[e.ID]++
			}
		}
		if slices.Min(ended) != 1 || slices.Max(ended) != 1 {
			t.Fatalf("the operations ended %v times", ended)
		}
		if slices.ContainsFunc(fences, func(b []byte) bool { return bytes.Count(b, []byte{fence}) != len(b) }) {
			t.Fatal("a byte outside the buffers has changed")
		}
		for _, op := range []rxd.Op{{}, {Flags: rxd.Tagged, Ignore: ^uint64(0)}} {
			op.Kind, op.Flags = rxd.OpRecv, op.Flags|rxd.Peek|rxd.Discard
			for victim.post(op); victim.next().Err == nil; {
				victim.post(op)
			}
		}
		n.Run(time.Second)
		if !n.Idle() || victim.Stats().Peers != 0 {
			t.Fatalf("a timer or a session is left: %+v", victim.Stats())
		}
		victim.holdsNothing()
		bystander.delivers(victim, 1000)
	})
}
