package rxd_test

import (
	"runtime"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

// promptly is how soon a healthy peer's message must be received.
const promptly = 250 * time.Millisecond

// uploader returns a node that has begun to send count messages to server, over a link of the given rate.
func (n *simNet) uploader(server *simNode, rate float64, count, size int) *simNode {
	e := n.open(rxd.Config{})
	e.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: e.handle(server)}) // It opens the session.
	e.succeeds(1)
	n.Path(e.host.Addr(), server.host.Addr()).Limit.Rate = rate
	for i := range count {
		e.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.HasData, Data: uint64(i), Peer: e.handle(server), Buf: simBytes()[:size]})
	}
	return e
}

var receiveKinds = map[string]func(size int) rxd.Op{
	"alloc":  func(int) rxd.Op { return rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc} },
	"buffer": func(size int) rxd.Op { return rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, size)} },
	"multi":  func(size int) rxd.Op { return rxd.Op{Kind: rxd.OpRecv, Flags: rxd.MultiRecv, Buf: make([]byte, size)} },
}

func TestSimSlowSenderHoldsUpNoOtherPeer(t *testing.T) {
	for kind, receive := range receiveKinds {
		for _, c := range []struct {
			name                  string
			receives, count, size int
			rate                  float64
			dies                  bool
			budget                int
		}{
			{"dead", 1, 1, 1 << 20, 50e6, true, 0},
			{"dead within an eager message", 1, 1, 60_000, 1e6, true, 0},
			{"dead with every receive", 8, 8, 1 << 20, 50e6, true, 0},
			{"dead beyond the budget", 4, 4, 2 << 20, 50e6, true, 2 << 20},
			{"slow", 1, 2, 2 << 20, 10e6, false, 0},
			{"slow with every receive", 4, 6, 1 << 20, 20e6, false, 0},
			{"slow beyond the budget", 3, 4, 1 << 20, 20e6, false, 1 << 20},
			{"many in a row", 1, 30, 100_000, 10e6, false, 0},
		} {
			t.Run(kind+"/"+c.name, func(t *testing.T) {
				n := newSimNet(t)
				server, good := n.open(rxd.Config{MaxMessage: c.budget, MaxUnexpected: c.budget}), n.open(rxd.Config{})
				bad := n.uploader(server, c.rate, c.count, c.size)
				for range c.receives {
					server.post(receive(c.size))
				}
				n.Run(20 * time.Millisecond)
				if c.dies {
					bad.crash()
				}
				uploaded := 0
				serve := func() (isGood bool) {
					got := server.succeeds(1)
					if got.Flags&rxd.More == 0 {
						server.post(receive(c.size))
					}
					if got.Len == c.size {
						rxdtest.Same(t, got.Buf, simBytes()[:c.size])
						uploaded++
					}
					return got.Len == 2
				}
				for i := range 10 {
					sentAt := n.Now()
					good.send(server, []byte("hi"))
					for !serve() {
					}
					if took := n.Now().Sub(sentAt); took > promptly {
						t.Fatalf("message %d took %v", i, took)
					}
					n.Run(30 * time.Millisecond)
				}
				for !c.dies && uploaded < c.count {
					serve()
				}
				n.Run(2 * simTimeout)
				if held := server.Stats().Allocated; held != 0 {
					t.Errorf("%d bytes are still allocated", held)
				}
			})
		}
	}
}

func TestSimGivingWayKeepsEachPeersOrder(t *testing.T) {
	n := newSimNet(t)
	server, good := n.pair()
	slow := n.uploader(server, 10e6, 1, 1<<20)
	slow.send(server, []byte("later"))
	for id := range uint64(2) {
		server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, ID: id})
	}
	good.send(server, []byte("hi"))
	server.succeeds(1)
	if got := server.succeeds(1); got.ID != 0 || got.Len != 1<<20 {
		t.Errorf("receive %d took %d bytes, though the message after the large one has gone to receive 1", got.ID, got.Len)
	}
}

func TestSimAnnouncementsAllocateWithinABound(t *testing.T) {
	const size, receives = 4 << 20, 16
	n := newSimNet(t)
	server := n.open(rxd.Config{MaxMessage: size, MaxUnexpected: size})
	senders := []*simNode{n.uploader(server, 1e9, 4, size), n.uploader(server, 1e9, 4, size), n.uploader(server, 1e9, 4, size)}
	n.Run(time.Millisecond)
	for range receives {
		server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
	}
	n.Run(time.Millisecond)
	if held := server.Stats().Allocated; held != 2*size {
		t.Errorf("%d bytes are allocated, want MaxMessage and MaxUnexpected together", held)
	}
	small := n.open(rxd.Config{})
	small.send(server, simBytes()[:100_000])
	if got := server.succeeds(1); got.Len != 100_000 {
		t.Errorf("another peer's message waited for one of %d bytes", got.Len)
	}
	for range 4 * len(senders) {
		rxdtest.Same(t, server.succeeds(1).Buf, simBytes()[:size])
	}
}

func TestSimPollingWithAllocFinishesAndAllocatesOnce(t *testing.T) {
	skipUnlessPoolsKeep(t)
	const size = 8 << 20
	n := newSimNet(t)
	server := n.open(rxd.Config{})
	n.uploader(server, 1e9, 1, size)
	simBytes()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for polls := 0; ; polls++ {
		server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, ID: 1})
		n.Run(time.Millisecond)
		server.Cancel(1)
		got := server.next()
		if got.Err == nil {
			rxdtest.Same(t, got.Buf, simBytes()[:size])
			break
		}
		if polls == 200 {
			t.Fatal("the message never arrives")
		}
	}
	runtime.ReadMemStats(&after)
	if made := after.TotalAlloc - before.TotalAlloc; made > 4*size {
		t.Errorf("receiving %d bytes allocated %d", size, made)
	}
}

// The receives that took its later messages before it began to arrive cannot have passed it.
func TestSimGivingWayIgnoresEarlierReceives(t *testing.T) {
	const tags = 8
	n := newSimNet(t)
	server, good := n.pair()
	slow := n.uploader(server, 1e6, 1, 1<<20)
	server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}) // Notes are kept only while a receive is held.
	slow.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: 3, Peer: slow.handle(server), Buf: simBytes()[:1<<20]})
	for i := range uint64(tags) {
		tag := uint64(1) << i
		slow.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: tag, Peer: slow.handle(server)})
		server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tag})
	}
	server.succeeds(tags)
	n.Run(promptly)
	server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Alloc, Tag: 3})
	good.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: 3, Peer: good.handle(server), Buf: []byte("hi")})
	start := n.Now()
	if got, waited := server.succeeds(1), n.Now().Sub(start); got.Len != 2 || waited > promptly {
		t.Errorf("after %v, a message of %d bytes came first", waited, got.Len)
	}
}

// The receive that fetches a claimed message has no tag, and yet takes no untagged message.
func TestSimClaimDoesNotKeepAMessageFromGivingWay(t *testing.T) {
	n := newSimNet(t)
	server, good := n.pair()
	bad := n.uploader(server, 50e6, 1, 1<<20)
	bad.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: 7, Peer: bad.handle(server)})
	server.post(receiveKinds["buffer"](1 << 20))
	n.Run(20 * time.Millisecond)
	bad.crash()
	server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Peek | rxd.Claim, Tag: 7, ID: 1})
	server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Claim, ID: 1})
	server.succeeds(2)

	sentAt := n.Now()
	good.send(server, []byte("hi"))
	if got, waited := server.succeeds(1), n.Now().Sub(sentAt); got.Len != 2 || waited > promptly {
		t.Errorf("after %v the server received %+v", waited, got)
	}
}
