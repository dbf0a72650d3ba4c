// Package linktest is the conformance suite that every udpx.Link passes, and
// has helpers for the tests of one kind of link.
package linktest

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/udpx"
)

// A Pair is two fresh links that reach each other without loss or reordering.
// The suite closes them, so a cleanup must tolerate a second Close.
type Pair struct {
	A, B udpx.Link
	// ToA and ToB are the routes to each. Unset, they are its LocalAddr.
	ToA, ToB udpx.Route
	// Simulated says that the links' clock advances in Recv. They wake no sleeper.
	Simulated bool
	// NoECN says that the links do not carry ECN bits.
	NoECN bool
	// Allocates says that the links allocate for each packet.
	Allocates bool
}

// patience bounds every wait. It is long because the machine may be loaded.
const patience = 30 * time.Second

// Open opens a link that is closed when the test ends.
func Open(t testing.TB, d udpx.Driver, cfg udpx.LinkConfig) udpx.Link {
	t.Helper()
	l, err := d.Open(cfg)
	if err != nil {
		t.Fatalf("open %v: %v", cfg.Addr, err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// On returns the configuration for any port of an IP address.
func On(ip string) udpx.LinkConfig {
	return udpx.LinkConfig{Addr: netip.AddrPortFrom(netip.MustParseAddr(ip), 0)}
}

// To returns the route to l's LocalAddr.
func To(l udpx.Link) udpx.Route { return udpx.Route{Peer: l.Info().LocalAddr} }

// Pattern returns size bytes that depend on their position and on seed.
func Pattern(seed, size int) []byte {
	rng := rand.NewPCG(uint64(seed), 0)
	b := make([]byte, 0, size+8)
	for len(b) < size {
		b = binary.LittleEndian.AppendUint64(b, rng.Uint64())
	}
	return b[:size:size]
}

// Queue commits data as datagrams of size bytes, in as few trains as the link
// allows. It reports false if the link filled up first.
func Queue(l udpx.Link, r udpx.Route, data []byte, size int, train udpx.Train) bool {
	for first := true; first || len(data) > 0; first = false {
		room := l.Reserve(&r, max(size, 1))
		if room == nil {
			return false
		}
		train.Len = copy(room, data)
		l.Commit(train)
		data = data[train.Len:]
	}
	return true
}

// Flush flushes until nothing is pending, and returns the failures.
func Flush(t testing.TB, l udpx.Link) (failures []udpx.Failure) {
	t.Helper()
	Until(t, "Flush to finish", func() bool {
		return !l.Flush(func(f udpx.Failure) { failures = append(failures, f) })
	})
	return failures
}

// Send sends one datagram, and fails the test if the link refuses it.
func Send(t testing.TB, l udpx.Link, r udpx.Route, data []byte) {
	t.Helper()
	send(t, l, r, data, len(data), udpx.NotECT)
}

func send(t testing.TB, l udpx.Link, r udpx.Route, data []byte, size int, ecn udpx.ECN) {
	t.Helper()
	if !Queue(l, r, data, size, udpx.Train{ECN: ecn}) {
		t.Fatalf("an idle link has no room for %d bytes in datagrams of %d", len(data), size)
	}
	if f := Flush(t, l); len(f) > 0 {
		t.Fatalf("sending %d bytes in datagrams of %d: %v", len(data), size, f[0].Err)
	}
}

// Recv waits for n datagrams and returns copies of them, one to a packet. Meanwhile
// it flushes the senders, which must report no failure.
func Recv(t testing.TB, l udpx.Link, n int, senders ...udpx.Link) (got []udpx.Packet) {
	t.Helper()
	Until(t, "datagrams", func() bool {
		for _, s := range senders {
			s.Flush(func(f udpx.Failure) { t.Errorf("late failure: %v", f.Err) })
		}
		got = append(got, Poll(t, l)...)
		return len(got) >= n
	})
	Equal(t, "the number of datagrams", len(got), n)
	return got
}

// Poll calls Recv once and returns copies of the datagrams, one to a packet.
func Poll(t testing.TB, l udpx.Link) (got []udpx.Packet) {
	t.Helper()
	var pkts [16]udpx.Packet
	n, err := l.Recv(pkts[:])
	Equal(t, "the error of Recv", err, nil)
	for _, p := range pkts[:n] {
		for _, data := range datagrams(bytes.Clone(p.Data), cmp.Or(p.Segment, len(p.Data))) {
			p.Data, p.Segment = data, 0
			got = append(got, p)
		}
	}
	return got
}

// datagrams cuts a train into those of size bytes. An empty train is one datagram.
func datagrams(train []byte, size int) [][]byte {
	if len(train) == 0 {
		return [][]byte{train}
	}
	return slices.Collect(slices.Chunk(train, size))
}

// Quiet fails the test if l receives anything in the next few milliseconds.
func Quiet(t testing.TB, l udpx.Link) {
	t.Helper()
	for i := range 210 {
		if got := Poll(t, l); len(got) > 0 {
			t.Fatalf("got an unexpected datagram of %d bytes from %v", len(got[0].Data), got[0].Route.Peer)
		}
		pause(i)
	}
}

// Until calls done until it reports true, or fails the test in the end.
func Until(t testing.TB, what string, done func() bool) {
	t.Helper()
	for start, i := time.Now(), 0; !done(); i++ {
		if time.Since(start) > patience {
			t.Fatalf("gave up waiting: %s", what)
		}
		pause(i)
	}
}

func pause(round int) {
	if round > 200 {
		time.Sleep(100 * time.Microsecond)
	}
}

// Equal ends the test unless got is want.
func Equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}

// Same ends the test unless got has the bytes of want.
func Same(t testing.TB, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	t.Fatalf("got %d bytes, want %d; they differ from offset %d", len(got), len(want), at)
}

// A Sleeper parks on a link as an endpoint would.
type Sleeper struct{ parker *progress.Parker }

// NewSleeper returns a sleeper that lasts as long as the test.
func NewSleeper(t testing.TB) Sleeper {
	t.Helper()
	p, err := progress.NewParker()
	Equal(t, "the error of NewParker", err, nil)
	t.Cleanup(p.Close)
	return Sleeper{p}
}

// Arm arms l and reports whether it is ready already.
func (s Sleeper) Arm(l udpx.Link) bool { return l.Arm((*udpx.Waker)(s.parker)) }

// Park sleeps for at most d, and reports whether it was woken sooner.
func (s Sleeper) Park(d time.Duration) bool {
	deadline := clock.Now().Add(d)
	s.parker.Park(deadline)
	return clock.Now() < deadline
}
