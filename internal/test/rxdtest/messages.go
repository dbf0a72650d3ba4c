package rxdtest

import (
	"encoding/binary"
	"reflect"
	"slices"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// The IDs of a case's send and receive. They differ because both may complete
// to one queue. Series count up from them.
const (
	sendID = 1 << 20
	recvID = 2 << 20
)

// boundaries returns sizes round each one at which the protocol or a link
// changes its ways: a packet at the usual MTUs, a page, the inject and eager
// limits, and the first grant.
func boundaries() (sizes []int) {
	for _, edge := range []int{1, 128, 4096, 8192, 16384, eager, 256 << 10} {
		sizes = append(sizes, edge-1, edge, edge+1)
	}
	// Headers take a varying part of a packet, so these edges are wide.
	for _, packet := range []int{1200, 1472} {
		for n := packet - 72; n <= packet; n++ {
			sizes = append(sizes, n)
		}
	}
	return append(sizes, eager-100, eager-50, 1<<20+1)
}

func (p *Pair) wantEntry(got, want cq.Entry) {
	p.t.Helper()
	if _, certified := p.B.PeerTLS(got.Session); certified {
		want.Session = got.Session
	}
	Same(p.t, got.Buf, want.Buf)
	got.Buf, want.Buf = nil, nil
	if !reflect.DeepEqual(got, want) {
		p.t.Fatalf("wrong entry\n got %+v\nwant %+v", got, want)
	}
}

func (p *Pair) wantFlags(e cq.Entry, want rxd.Flags) {
	p.t.Helper()
	if e.Flags != want {
		p.t.Fatalf("entry %d has the flags %v, want %v", e.ID, e.Flags, want)
	}
}

// eachOrder passes a message from A to B twice: to a receive that is posted
// already, then to one that comes late. It gives check the receive's entry.
func (p *Pair) eachOrder(send rxd.Op, recv func() rxd.Op, want error, check func(cq.Entry)) {
	p.t.Helper()
	send.Kind, send.ID = rxd.OpSend, sendID
	for _, late := range []bool{false, true} {
		op := recv()
		op.Kind, op.ID = rxd.OpRecv, recvID
		if late {
			p.A.Start(send)
			p.A.Sync()
			p.B.Start(op)
		} else {
			p.B.Start(op)
			p.A.Start(send)
		}
		check(p.B.Want(recvID, want))
		p.A.Want(sendID, p.sendOutcome(&send, want))
	}
}

// sendOutcome returns the error of a send whose receive has ended with received.
// The two are the same if the send waited for the receive.
func (p *Pair) sendOutcome(send *rxd.Op, received error) error {
	if p.A.Info().Wire == rxd.Native && len(send.Buf) > eager || send.Flags&rxd.DeliveryComplete != 0 {
		return received
	}
	return nil
}

func testEcho(p *Pair) {
	buf := make([]byte, 100)
	for i := range 20 {
		data := Pattern(i, i*5)
		Must(p.t, p.A.Send(p.A.Ctx, p.A.Peer, data))
		n, from, err := p.B.Recv(p.B.Ctx, buf)
		Must(p.t, err)
		Must(p.t, p.B.Send(p.B.Ctx, from, buf[:n]))
		clear(buf)
		n, from, err = p.A.Recv(p.A.Ctx, buf)
		Must(p.t, err)
		Same(p.t, buf[:n], data)
		if from != p.A.Peer {
			p.t.Fatalf("the echo came from %d, want %d", from, p.A.Peer)
		}
	}
}

func testSizesExpected(p *Pair)   { p.passSizes(false) }
func testSizesUnexpected(p *Pair) { p.passSizes(true) }

func (p *Pair) passSizes(late bool) {
	sizes := boundaries()
	data := Pattern(2, 2<<20)
	var sends, recvs []rxd.Op
	for i, n := range sizes {
		sends = append(sends, rxd.Op{Kind: rxd.OpSend, ID: sendID + uint64(i), Buf: data[i:][:n]})
		recvs = append(recvs, rxd.Op{Kind: rxd.OpRecv, ID: recvID + uint64(i), Buf: make([]byte, n+i%2)})
	}
	if late {
		p.A.Start(sends...)
		p.A.Want(sendID, nil)
		p.B.Start(recvs...)
	} else {
		p.B.Start(recvs...)
		p.A.Start(sends...)
		p.A.Want(sendID, nil)
	}
	for i, op := range sends {
		Same(p.t, p.B.Want(recvs[i].ID, nil).Buf, op.Buf)
		if i > 0 {
			p.A.Want(op.ID, nil)
		}
	}
}

func testBothWaysInOrder(p *Pair) {
	const n = 500
	sides := []*Side{p.A, p.B}
	for i := range uint64(n) {
		for way, s := range sides {
			tag, id := uint64(way), i*2+uint64(way)
			s.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: tag, ID: sendID + id, Buf: binary.AppendUvarint(nil, i)})
			sides[1-way].Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tag, ID: recvID + id, Buf: make([]byte, 8)})
		}
	}
	for id := range uint64(2 * n) {
		sides[id%2].Want(sendID+id, nil)
		Same(p.t, sides[1-id%2].Want(recvID+id, nil).Buf, binary.AppendUvarint(nil, id/2))
	}
}

func testEntries(p *Pair) {
	const tag, extra = 0xfedcba9876543210, 0x8000000000000001
	for _, n := range classes {
		data := Pattern(n, n)
		p.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tag, ID: recvID, Context: "in", Buf: make([]byte, n+9)})
		p.A.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.HasData, Tag: tag, Data: extra, ID: sendID, Context: "out", Buf: data})
		p.wantEntry(p.A.Next(sendID), cq.Entry{
			ID: sendID, Context: "out", Flags: rxd.Send | rxd.Tagged, Len: n, Peer: p.A.Peer, Tag: tag,
		})
		p.wantEntry(p.B.Next(recvID), cq.Entry{
			ID: recvID, Context: "in", Flags: rxd.Recv | rxd.Tagged | rxd.HasData, Buf: data, Len: n,
			Peer: p.B.Peer, From: p.A.LocalAddr(), Tag: tag, Data: extra,
		})
	}
}

// cut splits b unevenly, with empty pieces among the rest.
func cut(b []byte, step int) (pieces [][]byte) {
	for n := 0; len(b) > 0; n = n*step + 1 {
		n = min(n, len(b))
		pieces, b = append(pieces, b[:n:n], nil), b[n:]
	}
	return pieces
}

func testGatherScatter(p *Pair) {
	for _, n := range classes {
		data, got := Pattern(n, n), make([]byte, n)
		p.eachOrder(rxd.Op{Bufs: cut(data, 3)}, func() rxd.Op { return rxd.Op{Bufs: cut(got, 5)} }, nil, func(e cq.Entry) {
			Same(p.t, got, data)
			if e.Len != n || e.Buf != nil {
				p.t.Fatalf("a scattered receive of %d bytes has Len %d and %d bytes in Buf", n, e.Len, len(e.Buf))
			}
			clear(got)
		})
	}
}

func testTruncation(p *Pair) {
	for _, n := range classes[1:] {
		data := Pattern(n, n)
		for _, room := range []int{0, 1, n - 1} {
			buf := make([]byte, n)
			p.eachOrder(rxd.Op{Buf: data}, func() rxd.Op { return rxd.Op{Buf: buf[:room]} }, rxd.ErrTruncated, func(e cq.Entry) {
				Same(p.t, e.Buf, data[:room])
				Same(p.t, buf[room:], make([]byte, n-room))
				if e.Len != n {
					p.t.Fatalf("a truncated message of %d bytes has Len %d", n, e.Len)
				}
				clear(buf)
			})
		}
	}
}

func testSmallOvertakesLarge(p *Pair) {
	data := Pattern(3, large)
	p.A.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: 1, ID: sendID, Buf: data})
	p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: data[:eager]})
	Same(p.t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}).Buf, data[:eager])
	p.A.WantNoEntry()
	Same(p.t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc | rxd.Tagged, Tag: 1}).Buf, data)
	p.A.Want(sendID, nil)
}

func testTags(p *Pair) {
	sends := []rxd.Op{
		{Flags: rxd.Tagged, Tag: 0x11},
		{},
		{Flags: rxd.Tagged, Tag: 0x21},
		{Flags: rxd.Tagged},
		{Flags: rxd.Tagged, Tag: 0x22},
		{Flags: rxd.Tagged, Tag: 0x11},
		{Flags: rxd.Tagged, Tag: 1 << 63},
	}
	// Each receive's ID is the send that it must get, whichever come first.
	recvs := []rxd.Op{
		{ID: 3, Flags: rxd.Tagged},
		{ID: 2, Flags: rxd.Tagged, Tag: 0x2f, Ignore: 0x0f},
		{ID: 0, Flags: rxd.Tagged, Tag: 0x01, Ignore: 0xf0},
		{ID: 5, Flags: rxd.Tagged, Tag: 0x11, Peer: p.B.Peer},
		{ID: 4, Flags: rxd.Tagged, Ignore: ^uint64(0)},
		{ID: 6, Flags: rxd.Tagged, Tag: 1 << 63},
		{ID: 1},
	}
	for i := range recvs {
		recvs[i].Kind, recvs[i].Buf = rxd.OpRecv, make([]byte, 1)
	}
	for _, late := range []bool{false, true} {
		if !late {
			p.B.Start(recvs...)
		}
		for i, op := range sends {
			op.Kind, op.Buf = rxd.OpSend, []byte{byte(i)}
			p.A.Run(op)
		}
		if late {
			p.B.Start(recvs...)
		}
		for i, op := range sends {
			if e := p.B.Want(uint64(i), nil); e.Buf[0] != byte(i) || e.Tag != op.Tag {
				p.t.Fatalf("late=%v: the receive meant for message %d got message %d, with tag %#x", late, i, e.Buf[0], e.Tag)
			}
		}
	}
}

func testNamedPeer(p *Pair) {
	if p.A.Endpoint != p.B.Endpoint {
		// B's own message is the older one, and must be passed over.
		self := Handle(p.t, p.B.Endpoint, p.B.Endpoint)
		p.B.Run(rxd.Op{Kind: rxd.OpSend, Peer: self, Buf: []byte("own")})
		defer func() { Same(p.t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, Peer: self}).Buf, []byte("own")) }()
	}
	data := []byte("from A")
	p.eachOrder(rxd.Op{Buf: data}, func() rxd.Op { return rxd.Op{Flags: rxd.Alloc, Peer: p.B.Peer} }, nil, func(e cq.Entry) {
		Same(p.t, e.Buf, data)
	})
}

func testInject(p *Pair) {
	for _, n := range []int{0, 1, 2000, p.A.Info().MaxInject} {
		data := Pattern(n, n)
		buf := slices.Clone(data)
		Must(p.t, p.A.Inject(p.A.Peer, buf))
		p.A.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Inject | rxd.More, ID: sendID, Bufs: cut(buf, 7)})
		clear(buf)
		p.A.Want(sendID, nil)
		for range 2 {
			Same(p.t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}).Buf, data)
		}
	}
}

func testSilentAndMore(p *Pair) {
	var sent, received cq.Counter
	var bufs [][]byte
	for _, n := range classes {
		bufs = append(bufs, make([]byte, n))
		// Nothing follows the last More, and it must go out all the same.
		p.A.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Silent | rxd.More, Counter: &sent, Buf: Pattern(n, n)})
		p.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Silent | rxd.More, Counter: &received, Buf: bufs[len(bufs)-1]})
	}
	Must(p.t, received.Wait(p.B.Ctx, uint64(len(classes))))
	Must(p.t, sent.Wait(p.A.Ctx, uint64(len(classes))))
	for _, b := range bufs {
		Same(p.t, b, Pattern(len(b), len(b)))
	}

	p.A.Start(rxd.Op{Kind: rxd.OpWrite, Flags: rxd.Silent, Counter: &sent, ID: sendID, Key: 0xbad})
	p.A.Want(sendID, rxd.ErrAccess)
	if sent.Errors() != 1 || sent.Value() != uint64(len(classes)) {
		p.t.Fatalf("the counter has %d successes and %d errors, want %d and 1", sent.Value(), sent.Errors(), len(classes))
	}
}

func testDeliveryComplete(p *Pair) {
	for _, n := range classes {
		data := Pattern(n, n)
		p.A.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.DeliveryComplete, ID: sendID, Buf: data})
		p.A.Sync()
		p.A.WantNoEntry()
		p.B.Start(rxd.Op{Kind: rxd.OpRecv, ID: recvID, Buf: make([]byte, n)})
		p.A.Want(sendID, nil)
		if p.B.Cancel(recvID) != 0 {
			p.t.Fatalf("a send of %d bytes completed before its receive", n)
		}
		Same(p.t, p.B.Want(recvID, nil).Buf, data)
	}
	for _, n := range classes[1:] {
		short := func() rxd.Op { return rxd.Op{Buf: make([]byte, n-1)} }
		p.eachOrder(rxd.Op{Flags: rxd.DeliveryComplete, Buf: make([]byte, n)}, short, rxd.ErrTruncated, func(cq.Entry) {})
	}
}
