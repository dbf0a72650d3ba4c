package rxdtest

import (
	"context"
	"encoding/binary"
	"errors"
	"reflect"
	"slices"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/linktest"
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

func (p suite) wantEntry(got, want cq.Entry) {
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

// wantLen checks the entry of a message of n bytes, none of which are in its Buf.
func (p suite) wantLen(e cq.Entry, n int) {
	p.t.Helper()
	linktest.Equal(p.t, "Len", e.Len, n)
	linktest.Equal(p.t, "bytes in Buf", len(e.Buf), 0)
}

// eachOrder passes a message from A to B twice: to a receive that is posted
// already, then to one that comes late. It gives check the receive's entry.
func (p suite) eachOrder(send, recv rxd.Op, want error, check func(cq.Entry)) {
	p.t.Helper()
	send.Kind, send.ID, recv.Kind, recv.ID = rxd.OpSend, sendID, rxd.OpRecv, recvID
	var sendErr error // that of the receive, if the send waits for it
	if p.A.Info().Wire == rxd.Native && len(send.Buf) > eager || send.Flags&rxd.DeliveryComplete != 0 {
		sendErr = want
	}
	p.B.Start(recv)
	p.A.Start(send)
	check(p.B.Want(recvID, want))
	p.A.Want(sendID, sendErr)

	p.A.Start(send)
	p.A.Sync()
	p.B.Start(recv)
	check(p.B.Want(recvID, want))
	p.A.Want(sendID, sendErr)
}

func (p suite) Echo() {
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
		linktest.Equal(p.t, "the echo's sender", from, p.A.Peer)
	}
}

func (p suite) SizesExpected()   { p.passSizes(false) }
func (p suite) SizesUnexpected() { p.passSizes(true) }

func (p suite) passSizes(late bool) {
	sizes := boundaries()
	data := Pattern(2, 2<<20)
	var sends, recvs []rxd.Op
	for i, n := range sizes {
		sends = append(sends, rxd.Op{Kind: rxd.OpSend, ID: sendID + uint64(i), Buf: data[i:][:n]})
		recvs = append(recvs, rxd.Op{Kind: rxd.OpRecv, ID: recvID + uint64(i), Buf: make([]byte, n+i%2)})
	}
	if !late {
		p.B.Start(recvs...)
	}
	p.A.Start(sends...)
	p.A.Want(sendID, nil)
	if late {
		p.B.Start(recvs...)
	}
	for i, op := range sends {
		Same(p.t, p.B.Want(recvs[i].ID, nil).Buf, op.Buf)
		if i > 0 {
			p.A.Want(op.ID, nil)
		}
	}
}

func (p suite) BothWaysInOrder() {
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

func (p suite) Entries() {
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

func (p suite) GatherScatter() {
	for _, n := range classes {
		data, got := Pattern(n, n), make([]byte, n)
		p.eachOrder(rxd.Op{Bufs: cut(data, 3)}, rxd.Op{Bufs: cut(got, 5)}, nil, func(e cq.Entry) {
			Same(p.t, got, data)
			linktest.Equal(p.t, "Len", e.Len, n)
			linktest.Equal(p.t, "Buf is nil", e.Buf == nil, true)
			clear(got)
		})
	}
}

func (p suite) Truncation() {
	for _, n := range classes[1:] {
		data := Pattern(n, n)
		for _, room := range []int{0, 1, n - 1} {
			buf := make([]byte, n)
			p.eachOrder(rxd.Op{Buf: data}, rxd.Op{Buf: buf[:room]}, rxd.ErrTruncated, func(e cq.Entry) {
				Same(p.t, e.Buf, data[:room])
				Same(p.t, buf[room:], make([]byte, n-room))
				linktest.Equal(p.t, "Len", e.Len, n)
				clear(buf)
			})
		}
	}
}

func (p suite) SmallOvertakesLarge() {
	data := Pattern(3, large)
	p.A.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: 1, ID: sendID, Buf: data})
	p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: data[:eager]})
	p.B.wantMessage(data[:eager])
	p.A.WantNoEntry()
	Same(p.t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc | rxd.Tagged, Tag: 1}).Buf, data)
	p.A.Want(sendID, nil)
}

func (p suite) Tags() {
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

func (p suite) NamedPeer() {
	if p.A.Endpoint != p.B.Endpoint {
		// B's own message is the older one, and must be passed over.
		self := Handle(p.t, p.B.Endpoint, p.B.Endpoint)
		p.B.Run(rxd.Op{Kind: rxd.OpSend, Peer: self, Buf: []byte("own")})
		defer func() { Same(p.t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, Peer: self}).Buf, []byte("own")) }()
	}
	data := []byte("from A")
	p.eachOrder(rxd.Op{Buf: data}, rxd.Op{Flags: rxd.Alloc, Peer: p.B.Peer}, nil, func(e cq.Entry) {
		Same(p.t, e.Buf, data)
	})
}

func (p suite) Inject() {
	for _, n := range []int{0, 1, 2000, p.A.Info().MaxInject} {
		data := Pattern(n, n)
		buf := slices.Clone(data)
		Must(p.t, p.A.Inject(p.A.Peer, buf))
		p.A.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Inject | rxd.More, ID: sendID, Bufs: cut(buf, 7)})
		clear(buf)
		p.A.Want(sendID, nil)
		for range 2 {
			p.B.wantMessage(data)
		}
	}
}

func (p suite) SilentAndMore() {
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
	linktest.Equal(p.t, "errors counted", sent.Errors(), 1)
	linktest.Equal(p.t, "successes counted", sent.Value(), uint64(len(classes)))
}

func (p suite) DeliveryComplete() {
	for _, n := range classes {
		data := Pattern(n, n)
		p.A.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.DeliveryComplete, ID: sendID, Buf: data})
		p.A.Sync()
		p.A.WantNoEntry()
		p.B.Start(rxd.Op{Kind: rxd.OpRecv, ID: recvID, Buf: make([]byte, n)})
		p.A.Want(sendID, nil)
		linktest.Equal(p.t, "receives pending after the send", p.B.Cancel(recvID), 0)
		Same(p.t, p.B.Want(recvID, nil).Buf, data)
	}
	for _, n := range classes[1:] {
		p.eachOrder(rxd.Op{Flags: rxd.DeliveryComplete, Buf: make([]byte, n)}, rxd.Op{Buf: make([]byte, n-1)}, rxd.ErrTruncated, func(cq.Entry) {})
	}
}

func (p suite) Alloc() {
	for _, n := range append([]int{maxMessage}, classes...) {
		data := Pattern(n, n)
		var kept [][]byte
		p.eachOrder(rxd.Op{Buf: data}, rxd.Op{Flags: rxd.Alloc}, nil, func(e cq.Entry) {
			kept = append(kept, e.Buf)
		})
		Same(p.t, kept[0], data)
		clear(kept[0])
		Same(p.t, kept[1], data)
	}
	p.A.Start(rxd.Op{Kind: rxd.OpSend, ID: sendID, Buf: make([]byte, maxMessage+1)})
	p.wantLen(p.B.Fail(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}, rxd.ErrTooLarge), maxMessage+1)
	p.A.Want(sendID, rxd.ErrTooLarge)
}

func (p suite) MultiRecv() {
	// The messages fill the buffer exactly. They may complete in any order.
	total := sum(classes)
	p.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.MultiRecv, ID: recvID, Buf: make([]byte, total)})
	for _, n := range classes {
		p.A.Start(rxd.Op{Kind: rxd.OpSend, ID: sendID, Buf: Pattern(n, n)})
	}
	var entries []cq.Entry
	for i := range classes {
		p.A.Want(sendID, nil)
		want := rxd.Recv | rxd.MultiRecv | rxd.More
		if i == len(classes)-1 {
			want &^= rxd.More
		}
		entries = append(entries, p.B.Want(recvID, nil))
		linktest.Equal(p.t, "flags", entries[i].Flags, want)
	}
	for _, e := range entries {
		Same(p.t, e.Buf, Pattern(e.Len, e.Len))
		total -= e.Len
	}
	linktest.Equal(p.t, "bytes of the buffer that are in no entry", total, 0)

	// A message that does not fit releases the buffer and goes to the next.
	p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: Pattern(1, 60)})
	p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: Pattern(2, 60)})
	p.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.MultiRecv, ID: recvID, Buf: make([]byte, 100)})
	Same(p.t, p.B.Want(recvID, nil).Buf, Pattern(1, 60))
	linktest.Equal(p.t, "flags", p.B.Want(recvID, nil).Flags, rxd.MultiRecv)
	p.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.MultiRecv, ID: recvID, Buf: make([]byte, 100)})
	Same(p.t, p.B.Want(recvID, nil).Buf, Pattern(2, 60))
	p.B.cancel(recvID)
}

func (p suite) PeekAndClaim() {
	tagged := func(flags rxd.Flags) rxd.Op {
		return rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | flags, Tag: 7, ID: recvID}
	}
	for _, n := range classes {
		data := Pattern(n, n)
		p.B.Fail(tagged(rxd.Peek), rxd.ErrNoMessage)
		p.A.Start(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.HasData, Tag: 7, Data: 9, ID: sendID, Buf: data})
		p.A.Run(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: 7, Buf: []byte("second")})
		for _, flags := range []rxd.Flags{rxd.Peek, rxd.Peek | rxd.Claim} {
			p.wantEntry(p.B.Run(tagged(flags)), cq.Entry{
				ID: recvID, Flags: rxd.Recv | rxd.Tagged | rxd.HasData, Len: n, Peer: p.B.Peer, From: p.A.LocalAddr(), Tag: 7, Data: 9,
			})
		}
		Same(p.t, p.B.Run(tagged(rxd.Alloc)).Buf, []byte("second"))
		Same(p.t, p.B.Run(tagged(rxd.Claim|rxd.Alloc)).Buf, data)
		p.B.Fail(tagged(rxd.Claim), rxd.ErrNoMessage)
		p.A.Want(sendID, nil)
	}
}

func (p suite) Discard() {
	for _, n := range classes {
		send := rxd.Op{Kind: rxd.OpSend, ID: sendID, Buf: make([]byte, n)}
		check := func(e cq.Entry) { p.wantLen(e, n) }
		p.eachOrder(send, rxd.Op{Flags: rxd.Discard}, nil, check)

		p.A.Start(send, send)
		p.A.Sync()
		check(p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Peek | rxd.Discard}))
		check(p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Peek | rxd.Claim, ID: 5}))
		check(p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Claim | rxd.Discard, ID: 5}))
		p.A.Want(sendID, nil)
		p.A.Want(sendID, nil)

		p.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Discard | rxd.Silent})
		p.A.Run(send)
	}
}

func (p suite) CancelRecv() {
	buf := make([]byte, 4)
	p.B.Start(rxd.Op{Kind: rxd.OpRecv, ID: recvID, Buf: buf})
	p.B.cancel(recvID)
	linktest.Equal(p.t, "operations that a second Cancel found", p.B.Cancel(recvID), 0)
	ctx, stop := context.WithTimeout(p.B.Ctx, time.Millisecond)
	defer stop()
	if _, _, err := p.B.Recv(ctx, buf); !errors.Is(err, rxd.ErrCanceled) || !errors.Is(err, context.DeadlineExceeded) {
		p.t.Fatalf("Recv past its deadline: %v", err)
	}
	p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: []byte("late")})
	p.B.wantMessage([]byte("late"))
	Same(p.t, buf, make([]byte, 4))
}

func (p suite) CancelSend() {
	data := Pattern(4, large)
	p.A.Start(rxd.Op{Kind: rxd.OpSend, ID: sendID, Buf: data})
	p.A.Sync()
	p.A.cancel(sendID)
	clear(data)
	p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: []byte("next")})
	p.B.wantMessage([]byte("next"))
}

// CancelRace cancels receives while their messages arrive. Each message
// must come exactly once, and a cancelled buffer must be left alone.
func (p suite) CancelRace() {
	for i := range 24 {
		n := classes[i%len(classes)]
		data, buf := Pattern(i, n), make([]byte, n)
		p.B.Start(rxd.Op{Kind: rxd.OpRecv, ID: recvID, Buf: buf})
		p.A.Start(rxd.Op{Kind: rxd.OpSend, ID: sendID, Buf: data})
		for start := time.Now(); time.Since(start) < time.Duration(i*i)*time.Microsecond; {
			p.B.RxCQ().Read(nil)
		}
		if p.B.Cancel(recvID) == 0 {
			Same(p.t, p.B.Want(recvID, nil).Buf, data)
		} else {
			clear(buf)
			p.B.Want(recvID, rxd.ErrCanceled)
			p.B.wantMessage(data)
			Same(p.t, buf, make([]byte, n))
		}
		p.A.Want(sendID, nil)
	}
}
