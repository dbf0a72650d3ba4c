package rxdtest

import (
	"context"
	"errors"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

func testAlloc(p *Pair) {
	for _, n := range append([]int{maxMessage}, classes...) {
		data := Pattern(n, n)
		var kept [][]byte
		p.eachOrder(rxd.Op{Buf: data}, func() rxd.Op { return rxd.Op{Flags: rxd.Alloc} }, nil, func(e cq.Entry) {
			kept = append(kept, e.Buf)
		})
		Same(p.t, kept[0], data)
		clear(kept[0])
		Same(p.t, kept[1], data)
	}
	p.A.Start(rxd.Op{Kind: rxd.OpSend, ID: sendID, Buf: make([]byte, maxMessage+1)})
	if e := p.B.Fail(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}, rxd.ErrTooLarge); e.Len != maxMessage+1 || len(e.Buf) != 0 {
		p.t.Fatalf("a message beyond MaxMessage has Len %d and %d bytes in Buf", e.Len, len(e.Buf))
	}
	p.A.Want(sendID, rxd.ErrTooLarge)
}

func testMultiRecv(p *Pair) {
	// The messages fill the buffer exactly. They may complete in any order.
	total := 0
	for _, n := range classes {
		total += n
	}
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
		p.wantFlags(entries[i], want)
	}
	for _, e := range entries {
		Same(p.t, e.Buf, Pattern(e.Len, e.Len))
		total -= e.Len
	}
	if total != 0 {
		p.t.Fatalf("%d bytes of the buffer are in no entry", total)
	}

	// A message that does not fit releases the buffer and goes to the next.
	p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: Pattern(1, 60)})
	p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: Pattern(2, 60)})
	p.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.MultiRecv, ID: recvID, Buf: make([]byte, 100)})
	Same(p.t, p.B.Want(recvID, nil).Buf, Pattern(1, 60))
	p.wantFlags(p.B.Want(recvID, nil), rxd.MultiRecv)
	p.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.MultiRecv, ID: recvID, Buf: make([]byte, 100)})
	Same(p.t, p.B.Want(recvID, nil).Buf, Pattern(2, 60))
	p.cancel(p.B, recvID)
}

func testPeekAndClaim(p *Pair) {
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

func testDiscard(p *Pair) {
	for _, n := range classes {
		send := rxd.Op{Kind: rxd.OpSend, ID: sendID, Buf: make([]byte, n)}
		check := func(e cq.Entry) {
			if e.Len != n || len(e.Buf) != 0 {
				p.t.Fatalf("a discarded message of %d bytes has Len %d and %d bytes in Buf", n, e.Len, len(e.Buf))
			}
		}
		p.eachOrder(send, func() rxd.Op { return rxd.Op{Flags: rxd.Discard} }, nil, check)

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

// cancel cancels an operation that cannot have completed.
func (p *Pair) cancel(s *Side, id uint64) cq.Entry {
	p.t.Helper()
	if n := s.Cancel(id); n != 1 {
		p.t.Fatalf("Cancel found %d operations, want 1", n)
	}
	return s.Want(id, rxd.ErrCanceled)
}

func testCancelRecv(p *Pair) {
	buf := make([]byte, 4)
	p.B.Start(rxd.Op{Kind: rxd.OpRecv, ID: recvID, Buf: buf})
	p.cancel(p.B, recvID)
	if n := p.B.Cancel(recvID); n != 0 {
		p.t.Fatalf("a second Cancel found %d operations", n)
	}
	ctx, stop := context.WithTimeout(p.B.Ctx, time.Millisecond)
	defer stop()
	if _, _, err := p.B.Recv(ctx, buf); !errors.Is(err, rxd.ErrCanceled) || !errors.Is(err, context.DeadlineExceeded) {
		p.t.Fatalf("Recv past its deadline: %v", err)
	}
	p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: []byte("late")})
	Same(p.t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}).Buf, []byte("late"))
	Same(p.t, buf, make([]byte, 4))
}

func testCancelSend(p *Pair) {
	data := Pattern(4, large)
	p.A.Start(rxd.Op{Kind: rxd.OpSend, ID: sendID, Buf: data})
	p.A.Sync()
	p.cancel(p.A, sendID)
	clear(data)
	p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: []byte("next")})
	Same(p.t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}).Buf, []byte("next"))
}

// testCancelRace cancels receives while their messages arrive. Each message
// must come exactly once, and a cancelled buffer must be left alone.
func testCancelRace(p *Pair) {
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
			Same(p.t, p.B.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}).Buf, data)
			Same(p.t, buf, make([]byte, n))
		}
		p.A.Want(sendID, nil)
	}
}
