package linktest

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/udpx"
)

// The exported methods of a suite are its cases.
type suite Pair

// Run runs the suite as subtests, each on a new pair.
func Run(t *testing.T, open func(t *testing.T) Pair) {
	for c := range reflect.TypeFor[suite]().Methods() {
		t.Run(c.Name, func(t *testing.T) {
			p := suite(open(t))
			defer p.A.Close()
			defer p.B.Close()
			p.ToA, p.ToB = cmp.Or(p.ToA, To(p.A)), cmp.Or(p.ToB, To(p.B))
			c.Func.Interface().(func(suite, *testing.T))(p, t)
		})
	}
}

// expect receives these datagrams on B.
func (p suite) expect(t *testing.T, want ...[]byte) {
	t.Helper()
	for i, got := range Recv(t, p.B, len(want), p.A) {
		Same(t, got.Data, want[i])
	}
}

// pass sends data from A to B, in datagrams of size bytes.
func (p suite) pass(t *testing.T, data []byte, size int) {
	t.Helper()
	send(t, p.A, p.ToB, data, size, udpx.NotECT)
	p.expect(t, datagrams(data, size)...)
}

func (p suite) Info(t *testing.T) {
	info := p.A.Info()
	if info.Name == "" || info.LocalAddr.Port() == 0 || info.RecvBuffer <= 0 {
		t.Errorf("Info = %+v, want a name, a port and a receive buffer", info)
	}
	Equal(t, "LocalAddr in unmapped form", info.LocalAddr.Addr(), info.LocalAddr.Addr().Unmap())
	if n := p.A.MaxPayload(p.ToB); n < 1200 || n > info.MaxDatagram {
		t.Errorf("MaxPayload = %d, want 1200 to MaxDatagram, %d", n, info.MaxDatagram)
	}
	if p.A.Flush(func(f udpx.Failure) { t.Errorf("an idle link failed: %v", f.Err) }) {
		t.Error("an idle link has something pending")
	}
	if n, err := p.A.Recv(nil); n != 0 || err != nil {
		t.Errorf("Recv(nil) = %d, %v", n, err)
	}
	Quiet(t, p.B)
}

func (p suite) Sizes(t *testing.T) {
	largest := p.A.MaxPayload(p.ToB)
	for _, size := range []int{1, 0, 2, 17, 63, 64, 65, 1199, 1200, largest - 1, largest} {
		p.pass(t, Pattern(size, size), size)
	}
	Quiet(t, p.B)
}

func (p suite) Reply(t *testing.T) {
	start := time.Now()
	Send(t, p.A, p.ToB, []byte("ping"))
	ping := Recv(t, p.B, 1, p.A)[0]
	Equal(t, "the ping's sender", ping.Route.Peer, p.ToA.Peer)
	if local := ping.Route.Local; local.IsValid() && local != p.ToB.Peer.Addr() {
		t.Errorf("the ping came to %v, want %v", local, p.ToB.Peer.Addr())
	}
	if ping.Age < 0 || !p.Simulated && ping.Age > time.Since(start)+10*time.Millisecond {
		t.Errorf("Age = %v, but it was sent %v ago", ping.Age, time.Since(start))
	}
	Send(t, p.B, ping.Route, []byte("pong"))
	pong := Recv(t, p.A, 1, p.B)[0]
	Equal(t, "the answer", string(pong.Data), "pong")
	Equal(t, "its sender", pong.Route.Peer, p.ToB.Peer)
}

func (p suite) Trains(t *testing.T) {
	for _, c := range []struct{ size, total int }{
		{1200, 1200}, {1200, 1201}, {1200, 2399}, {1200, 2400}, {1200, 40*1200 + 7}, {1200, 5}, {1, 3}, {64, 100 * 64},
	} {
		p.pass(t, Pattern(c.total, c.total), c.size)
	}
	Quiet(t, p.B)
}

func (p suite) Reserve(t *testing.T) {
	for _, size := range []int{1, 7, 1200, p.A.MaxPayload(p.ToB), p.A.Info().MaxDatagram} {
		room := p.A.Reserve(&p.ToB, size)
		if len(room) == 0 || len(room)%size != 0 {
			t.Errorf("Reserve(%d) lent %d bytes, want a whole number of datagrams", size, len(room))
		}
	}
	Flush(t, p.A)
	Quiet(t, p.B) // none of that was committed

	route := p.ToB
	room := p.A.Reserve(&route, 4)
	route = p.ToA // the link must not have kept the pointer
	p.A.Commit(udpx.Train{Len: copy(room, "kept")})
	copy(p.A.Reserve(&p.ToB, 4), "left")
	Flush(t, p.A)
	p.expect(t, []byte("kept"))
	Quiet(t, p.B)
}

// Lending checks that a received packet outlives all calls but Recv.
func (p suite) Lending(t *testing.T) {
	data := Pattern(1, 1000)
	Send(t, p.A, p.ToB, data)
	var lent [1]udpx.Packet
	Until(t, "a datagram", func() bool {
		n, _ := p.B.Recv(lent[:])
		return n == 1
	})
	more := Pattern(2, 20*1000)
	send(t, p.A, p.ToB, more, 1000, udpx.NotECT)
	send(t, p.B, lent[0].Route, more, 1000, udpx.NotECT)
	Recv(t, p.A, 20, p.B)
	p.B.Stats()
	NewSleeper(t).Arm(p.B)
	Same(t, lent[0].Data, data)

	var got []byte // one packet at a time loses none
	Until(t, "the rest", func() bool {
		if n, _ := p.B.Recv(lent[:]); n == 1 {
			got = append(got, lent[0].Data...)
		}
		return len(got) >= len(more)
	})
	Same(t, got, more)
}

func (p suite) ECN(t *testing.T) {
	Equal(t, "Info().ECN", p.B.Info().ECN, !p.NoECN)
	// A long run of one value, in case the link makes that its default.
	marks := slices.Repeat([]udpx.ECN{udpx.ECT0}, 40)
	for i, ecn := range append(marks, udpx.NotECT, udpx.ECT1, udpx.CE, udpx.ECT0) {
		count := 1 + i%3
		send(t, p.A, p.ToB, Pattern(i, count*100), 100, ecn)
		if p.NoECN {
			ecn = udpx.NotECT
		}
		for _, got := range Recv(t, p.B, count, p.A) {
			Equal(t, fmt.Sprint("the ECN of train ", i), got.ECN, ecn)
		}
	}
}

// Stream sends several megabytes, so that every ring wraps.
func (p suite) Stream(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	largest := min(p.A.MaxPayload(p.ToB), 20000)
	source := Pattern(3, 100000)
	for range 500 {
		var want [][]byte
		for range 1 + rng.IntN(4) {
			size := 1 + rng.IntN([]int{100, 1200, largest}[rng.IntN(3)])
			data := source[rng.IntN(50000):][:1+rng.IntN(min(12*size, 24000))]
			if !Queue(p.A, p.ToB, data, size, udpx.Train{}) {
				t.Fatal("the link is full after a few trains")
			}
			want = slices.AppendSeq(want, slices.Chunk(data, size))
		}
		if f := Flush(t, p.A); len(f) > 0 {
			t.Fatal(f[0].Err)
		}
		p.expect(t, want...)
	}
}

// Full floods a link that nobody reads. Loss is allowed, but not blocking,
// damage, reordering or a link that stays stuck.
func (p suite) Full(t *testing.T) {
	const size, most = 1200, 12000
	datagram := func(i int) []byte { return append([]byte{byte(i >> 8), byte(i)}, Pattern(i, size-2)...) }
	sent := 0
	for sent < most && Queue(p.A, p.ToB, datagram(sent), size, udpx.Train{}) {
		sent++
	}
	last := -1
	Until(t, "a datagram after the flood", func() bool {
		if !p.A.Flush(func(udpx.Failure) {}) {
			Queue(p.A, p.ToB, []byte("end"), 3, udpx.Train{})
		}
		for _, got := range Poll(t, p.B) {
			if string(got.Data) == "end" {
				return true
			}
			i := int(got.Data[0])<<8 | int(got.Data[1])
			if i <= last || i >= sent || !bytes.Equal(got.Data, datagram(i)) {
				t.Fatalf("datagram %d, after %d, is out of order or damaged", i, last)
			}
			last = i
		}
		return false
	})
	if last < 0 {
		t.Errorf("none of %d datagrams arrived", sent)
	}
}

func (p suite) Stats(t *testing.T) {
	p.pass(t, Pattern(4, 10*500+1), 500)
	if s := p.A.Stats(); s.TxPackets != 11 || s.TxBytes != 5001 || s.TxErrors != 0 || s.RxPackets != 0 {
		t.Errorf("the sender of 11 datagrams and 5001 bytes counts %+v", s)
	}
	if s := p.B.Stats(); s.RxPackets != 11 || s.RxBytes != 5001 || s.RxDropped != 0 || s.TxPackets != 0 {
		t.Errorf("the receiver of 11 datagrams and 5001 bytes counts %+v", s)
	}
}

// Wake sleeps as an endpoint does, with the datagram sent before Arm, after
// it, and at about the same time.
func (p suite) Wake(t *testing.T) {
	if p.Simulated {
		t.Skip("a simulation wakes its links itself")
	}
	s := NewSleeper(t)
	for i := range 150 {
		if i == 100 { // a link may put its wake-ups away while it is polled
			for range 200 {
				p.pass(t, []byte("x"), 1)
			}
		}
		sent := make(chan struct{})
		send := func() {
			defer close(sent)
			Queue(p.A, p.ToB, []byte{byte(i)}, 1, udpx.Train{})
			for p.A.Flush(func(f udpx.Failure) { t.Error(f.Err) }) {
				time.Sleep(100 * time.Microsecond)
			}
		}
		switch i % 3 {
		case 0:
			send()
		case 1:
			time.AfterFunc(300*time.Microsecond, send)
		case 2:
			go send()
		}
		var got []udpx.Packet
		for start := time.Now(); len(got) == 0 && time.Since(start) < patience; got = Poll(t, p.B) {
			if !s.Arm(p.B) && !s.Park(patience) {
				t.Errorf("round %d: no wake-up", i)
			}
		}
		<-sent
		if t.Failed() || len(got) != 1 || got[0].Data[0] != byte(i) {
			t.Fatalf("round %d: got %v", i, got)
		}
	}
}

// Sleep checks that a link with nothing to do lets its endpoint sleep.
func (p suite) Sleep(t *testing.T) {
	if p.Simulated {
		t.Skip("a simulation wakes its links itself")
	}
	p.Reply(t)
	for _, l := range []udpx.Link{p.A, p.B} {
		s, rounds := NewSleeper(t), 0
		for ; s.Arm(l) || s.Park(20*time.Millisecond); rounds++ {
			Poll(t, l)
			if rounds == 20 {
				t.Fatal("an idle link keeps reporting work")
			}
		}
	}
}

func (p suite) Allocations(t *testing.T) {
	if p.Allocates {
		t.Skip("this link allocates")
	}
	var pkts [8]udpx.Packet
	failed := func(f udpx.Failure) { t.Error(f.Err) }
	deadline := time.Now().Add(patience)
	exchange := func() {
		if p.A.Reserve(&p.ToB, 64) != nil {
			p.A.Commit(udpx.Train{Len: 64})
		}
		for n, i := 0, 0; n == 0 && time.Now().Before(deadline); i++ {
			p.A.Flush(failed)
			n, _ = p.B.Recv(pkts[:])
			pause(i)
		}
	}
	for range 200 {
		exchange()
	}
	Equal(t, "allocations for each datagram", testing.AllocsPerRun(200, exchange), 0)
	Equal(t, "datagrams that arrived", p.B.Stats().RxPackets, 401)
}

// Close closes with work in both directions, and then the peer sends on.
func (p suite) Close(t *testing.T) {
	p.Reply(t)
	Send(t, p.A, p.ToB, []byte("unread"))
	Queue(p.B, p.ToA, []byte("unsent"), 6, udpx.Train{})
	NewSleeper(t).Arm(p.B)
	Equal(t, "the error of Close", p.B.Close(), nil)
	if s := p.B.Stats(); s.RxPackets != 1 || p.B.Info().Name == "" {
		t.Errorf("after Close, Stats = %+v and Info = %+v", s, p.B.Info())
	}
	for range 3 {
		Queue(p.A, p.ToB, []byte("late"), 4, udpx.Train{})
		Flush(t, p.A)
		Poll(t, p.A) // a peer's going does not break the link
	}
}
