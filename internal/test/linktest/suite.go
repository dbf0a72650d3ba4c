package linktest

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/udpx"
)

// Run runs the suite as subtests, each on a new pair.
func Run(t *testing.T, open func(t *testing.T) Pair) {
	for _, c := range []struct {
		name string
		run  func(Pair, *testing.T)
	}{
		{"Info", Pair.testInfo},
		{"Sizes", Pair.testSizes},
		{"Reply", Pair.testReply},
		{"Trains", Pair.testTrains},
		{"Reserve", Pair.testReserve},
		{"Lending", Pair.testLending},
		{"ECN", Pair.testECN},
		{"Stream", Pair.testStream},
		{"Full", Pair.testFull},
		{"Stats", Pair.testStats},
		{"Wake", Pair.testWake},
		{"Sleep", Pair.testSleep},
		{"Allocations", Pair.testAllocations},
		{"Close", Pair.testClose},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := open(t)
			defer p.A.Close()
			defer p.B.Close()
			if !p.ToA.Peer.IsValid() {
				p.ToA = To(p.A)
			}
			if !p.ToB.Peer.IsValid() {
				p.ToB = To(p.B)
			}
			c.run(p, t)
		})
	}
}

// expect receives data, cut into datagrams of size bytes, on B.
func (p Pair) expect(t *testing.T, data []byte, size int) {
	t.Helper()
	want := slices.Collect(slices.Chunk(data, size))
	for i, got := range p.recv(t, p.B, len(want)) {
		if !bytes.Equal(got.Data, want[i]) {
			t.Fatalf("datagram %d of %d differs: %d bytes, want %d", i, len(want), len(got.Data), len(want[i]))
		}
	}
}

func (p Pair) testInfo(t *testing.T) {
	info := p.A.Info()
	if info.Name == "" || info.LocalAddr.Port() == 0 || info.RecvBuffer <= 0 {
		t.Errorf("Info = %+v, want a name, a port and a receive buffer", info)
	}
	if info.LocalAddr.Addr().Is4In6() {
		t.Errorf("LocalAddr %v is in mapped form", info.LocalAddr)
	}
	if n := p.A.MaxPayload(p.ToB); n < 1200 || n > info.MaxDatagram {
		t.Errorf("MaxPayload = %d, want 1200 to MaxDatagram, %d", n, info.MaxDatagram)
	}
	if p.A.Flush(func(f udpx.Failure) { t.Errorf("an idle link failed: %v", f.Err) }) {
		t.Error("an idle link has something pending")
	}
	if n, err := p.A.Recv(nil); n != 0 || err != nil {
		t.Errorf("Recv(nil) = %d, %v", n, err)
	}
	p.quiet(t, p.B)
}

func (p Pair) testSizes(t *testing.T) {
	largest := p.A.MaxPayload(p.ToB)
	for _, size := range []int{1, 0, 2, 17, 63, 64, 65, 1199, 1200, largest - 1, largest} {
		data := Pattern(size, size)
		p.send(t, p.A, p.ToB, data, size, udpx.NotECT)
		if got := p.recv(t, p.B, 1)[0]; !bytes.Equal(got.Data, data) {
			t.Errorf("sent %d bytes, got %d or different ones", size, len(got.Data))
		}
	}
	p.quiet(t, p.B)
}

func (p Pair) testReply(t *testing.T) {
	start := time.Now()
	p.send(t, p.A, p.ToB, []byte("ping"), 4, udpx.NotECT)
	ping := p.recv(t, p.B, 1)[0]
	if ping.Route.Peer != p.ToA.Peer {
		t.Errorf("the ping came from %v, want %v", ping.Route.Peer, p.ToA.Peer)
	}
	if local := ping.Route.Local; local.IsValid() && local != p.ToB.Peer.Addr() {
		t.Errorf("the ping came to %v, want %v", local, p.ToB.Peer.Addr())
	}
	if ping.Age < 0 || p.Step == nil && ping.Age > time.Since(start)+10*time.Millisecond {
		t.Errorf("Age = %v, but it was sent %v ago", ping.Age, time.Since(start))
	}
	p.send(t, p.B, ping.Route, []byte("pong"), 4, udpx.NotECT)
	if pong := p.recv(t, p.A, 1)[0]; string(pong.Data) != "pong" || pong.Route.Peer != p.ToB.Peer {
		t.Errorf("got %q from %v, want a pong from %v", pong.Data, pong.Route.Peer, p.ToB.Peer)
	}
}

func (p Pair) testTrains(t *testing.T) {
	for _, c := range []struct{ size, total int }{
		{1200, 1200}, {1200, 1201}, {1200, 2399}, {1200, 2400}, {1200, 40*1200 + 7}, {1200, 5}, {1, 3}, {64, 100 * 64},
	} {
		data := Pattern(c.total, c.total)
		p.send(t, p.A, p.ToB, data, c.size, udpx.NotECT)
		p.expect(t, data, c.size)
	}
	p.quiet(t, p.B)
}

func (p Pair) testReserve(t *testing.T) {
	for _, size := range []int{1, 7, 1200, p.A.MaxPayload(p.ToB), p.A.Info().MaxDatagram} {
		room := p.A.Reserve(&p.ToB, size)
		if len(room) == 0 || len(room)%size != 0 {
			t.Errorf("Reserve(%d) lent %d bytes, want a whole number of datagrams", size, len(room))
		}
	}
	p.flush(t, p.A)
	p.quiet(t, p.B) // none of that was committed

	route := p.ToB
	room := p.A.Reserve(&route, 4)
	route = p.ToA // the link must not have kept the pointer
	p.A.Commit(udpx.Train{Len: copy(room, "kept")})
	copy(p.A.Reserve(&p.ToB, 4), "left")
	p.flush(t, p.A)
	p.expect(t, []byte("kept"), 4)
	p.quiet(t, p.B)
}

// testLending checks that a received packet outlives all calls but Recv.
func (p Pair) testLending(t *testing.T) {
	data := Pattern(1, 1000)
	p.send(t, p.A, p.ToB, data, 1000, udpx.NotECT)
	var lent [1]udpx.Packet
	p.until(t, "a datagram", func() bool {
		n, _ := p.B.Recv(lent[:])
		return n == 1
	})
	more := Pattern(2, 20*1000)
	p.send(t, p.A, p.ToB, more, 1000, udpx.NotECT)
	p.send(t, p.B, lent[0].Route, more, 1000, udpx.NotECT)
	p.recv(t, p.A, 20)
	p.B.Stats()
	if p.Step == nil {
		NewSleeper(t).Arm(p.B)
	}
	if !bytes.Equal(lent[0].Data, data) {
		t.Error("lent data changed before the next Recv")
	}

	var got []byte // one packet at a time loses none
	p.until(t, "the rest", func() bool {
		if n, _ := p.B.Recv(lent[:]); n == 1 {
			got = append(got, lent[0].Data...)
		}
		return len(got) >= len(more)
	})
	if !bytes.Equal(got, more) {
		t.Error("the later datagrams differ")
	}
}

func (p Pair) testECN(t *testing.T) {
	if says := p.B.Info().ECN; says == p.NoECN {
		t.Errorf("Info().ECN is %v", says)
	}
	// A long run of one value, in case the link makes that its default.
	marks := slices.Repeat([]udpx.ECN{udpx.ECT0}, 40)
	for i, ecn := range append(marks, udpx.NotECT, udpx.ECT1, udpx.CE, udpx.ECT0) {
		count := 1 + i%3
		p.send(t, p.A, p.ToB, Pattern(i, count*100), 100, ecn)
		if p.NoECN {
			ecn = udpx.NotECT
		}
		for _, got := range p.recv(t, p.B, count) {
			if got.ECN != ecn {
				t.Fatalf("train %d arrived with ECN %d, want %d", i, got.ECN, ecn)
			}
		}
	}
}

// testStream sends several megabytes, so that every ring wraps.
func (p Pair) testStream(t *testing.T) {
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
		if f := p.flush(t, p.A); len(f) > 0 {
			t.Fatal(f[0].Err)
		}
		for i, got := range p.recv(t, p.B, len(want)) {
			if !bytes.Equal(got.Data, want[i]) {
				t.Fatalf("datagram %d of a burst differs: %d bytes, want %d", i, len(got.Data), len(want[i]))
			}
		}
	}
}

// testFull floods a link that nobody reads. Loss is allowed, but not blocking,
// damage, reordering or a link that stays stuck.
func (p Pair) testFull(t *testing.T) {
	const size, most = 1200, 12000
	datagram := func(i int) []byte { return append([]byte{byte(i >> 8), byte(i)}, Pattern(i, size-2)...) }
	sent := 0
	for sent < most && Queue(p.A, p.ToB, datagram(sent), size, udpx.Train{}) {
		sent++
	}
	last := -1
	p.until(t, "a datagram after the flood", func() bool {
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

func (p Pair) testStats(t *testing.T) {
	data := Pattern(4, 10*500+1)
	p.send(t, p.A, p.ToB, data, 500, udpx.NotECT)
	p.expect(t, data, 500)
	if s := p.A.Stats(); s.TxPackets != 11 || s.TxBytes != 5001 || s.TxErrors != 0 || s.RxPackets != 0 {
		t.Errorf("the sender of 11 datagrams and 5001 bytes counts %+v", s)
	}
	if s := p.B.Stats(); s.RxPackets != 11 || s.RxBytes != 5001 || s.RxDropped != 0 || s.TxPackets != 0 {
		t.Errorf("the receiver of 11 datagrams and 5001 bytes counts %+v", s)
	}
}

// testWake sleeps as an endpoint does, with the datagram sent before Arm, after
// it, and at about the same time.
func (p Pair) testWake(t *testing.T) {
	if p.Step != nil {
		t.Skip("a simulation wakes its links itself")
	}
	s := NewSleeper(t)
	for i := range 150 {
		if i == 100 { // a link may put its wake-ups away while it is polled
			for range 200 {
				p.send(t, p.A, p.ToB, []byte("x"), 1, udpx.NotECT)
				p.recv(t, p.B, 1)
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

// testSleep checks that a link with nothing to do lets its endpoint sleep.
func (p Pair) testSleep(t *testing.T) {
	if p.Step != nil {
		t.Skip("a simulation wakes its links itself")
	}
	p.testReply(t)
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

func (p Pair) testAllocations(t *testing.T) {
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
			p.pause(i)
		}
	}
	for range 200 {
		exchange()
	}
	if n := testing.AllocsPerRun(200, exchange); n != 0 {
		t.Errorf("%v allocations for each datagram", n)
	}
	if got := p.B.Stats().RxPackets; got != 401 {
		t.Errorf("%d of 401 datagrams arrived", got)
	}
}

// testClose closes with work in both directions, and then the peer sends on.
func (p Pair) testClose(t *testing.T) {
	p.testReply(t)
	p.send(t, p.A, p.ToB, []byte("unread"), 6, udpx.NotECT)
	Queue(p.B, p.ToA, []byte("unsent"), 6, udpx.Train{})
	if p.Step == nil {
		NewSleeper(t).Arm(p.B)
	}
	if err := p.B.Close(); err != nil {
		t.Errorf("Close: %v", err)
	}
	if s := p.B.Stats(); s.RxPackets != 1 || p.B.Info().Name == "" {
		t.Errorf("after Close, Stats = %+v and Info = %+v", s, p.B.Info())
	}
	for range 3 {
		Queue(p.A, p.ToB, []byte("late"), 4, udpx.Train{})
		p.flush(t, p.A)
		Poll(t, p.A) // a peer's going does not break the link
	}
}
