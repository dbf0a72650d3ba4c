package rxdtest

import (
	"context"
	"errors"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/rxd"
)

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
