package rxdtest

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/rxd"
)

// Patience bounds every wait, so that a lost completion fails its test.
const Patience = 30 * time.Second

// Context returns a context that ends with the test, or after Patience.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// The tests of endpoints wait, and make and compare bytes, as those of links do.
var Eventually, Pattern, Same = linktest.Until, linktest.Pattern, linktest.Same

// Open returns an endpoint that closes when the test ends.
func Open(t testing.TB, cfg rxd.Config) *rxd.Endpoint {
	t.Helper()
	e, err := rxd.Open(cfg)
	Must(t, err)
	t.Cleanup(func() { _ = e.Close() })
	return e
}

// OpenContexts returns a scalable endpoint that closes when the test ends.
func OpenContexts(t testing.TB, cfg rxd.Config, n int) []*rxd.Endpoint {
	t.Helper()
	eps, err := rxd.OpenContexts(cfg, n)
	Must(t, err)
	for _, e := range eps {
		t.Cleanup(func() { _ = e.Close() })
	}
	return eps
}

// Handle returns from's handle for to.
func Handle(t testing.TB, from, to *rxd.Endpoint) av.Addr {
	t.Helper()
	h, err := from.AV().Insert(to.LocalAddr())
	Must(t, err)
	return h.WithContext(uint8(to.Info().Context))
}

// A Pair is two endpoints that know each other.
type Pair struct{ A, B *Side }

// A Side is one endpoint of a pair. Its own methods end the test on a surprise,
// so they belong to the test's goroutine.
type Side struct {
	*rxd.Endpoint
	Peer av.Addr // the other side
	Ctx  context.Context

	t      testing.TB
	unread map[*cq.Queue][]cq.Entry // taken from a queue on the way to another entry
}

// Join introduces a and b to each other.
func Join(t testing.TB, a, b *rxd.Endpoint) *Pair {
	t.Helper()
	unread := make(map[*cq.Queue][]cq.Entry)
	p := &Pair{
		A: &Side{Endpoint: a, Peer: Handle(t, a, b), unread: unread},
		B: &Side{Endpoint: b, Peer: Handle(t, b, a), unread: unread},
	}
	p.bind(t)
	return p
}

// Loopback returns a pair of endpoints on IPv4 loopback, both with cfg.
func Loopback(t testing.TB, cfg rxd.Config) *Pair {
	t.Helper()
	cfg.Addr = "127.0.0.1:0"
	return Join(t, Open(t, cfg), Open(t, cfg))
}

func (p *Pair) bind(t testing.TB) {
	ctx := Context(t)
	p.A.t, p.B.t, p.A.Ctx, p.B.Ctx = t, t, ctx, ctx
}

// aim points anything but a receive at the other side, unless it has a peer.
func (s *Side) aim(op rxd.Op) rxd.Op {
	if op.Kind != rxd.OpRecv && op.Peer == av.Any {
		op.Peer = s.Peer
	}
	return op
}

// Start posts operations. Here and below, Peer defaults to the other side on
// all but receives.
func (s *Side) Start(ops ...rxd.Op) {
	s.t.Helper()
	ops = slices.Clone(ops)
	for i := range ops {
		ops[i] = s.aim(ops[i])
	}
	if n, err := s.Post(ops...); err != nil || n != len(ops) {
		s.t.Fatalf("Post took %d of %d operations: %v", n, len(ops), err)
	}
}

// Run does an operation that must succeed.
func (s *Side) Run(op rxd.Op) cq.Entry {
	s.t.Helper()
	return s.Fail(op, nil)
}

// Fail does an operation that must end with want.
func (s *Side) Fail(op rxd.Op, want error) cq.Entry {
	s.t.Helper()
	entry, err := s.Do(s.Ctx, s.aim(op))
	if !errors.Is(err, want) {
		s.t.Fatalf("%v with flags %v on %d bytes: got error %v, want %v", op.Kind, op.Flags, len(op.Buf), err, want)
	}
	return entry
}

// Next waits for the next entry with this ID in RxCQ, which must be TxCQ too.
func (s *Side) Next(id uint64) cq.Entry {
	s.t.Helper()
	q := s.RxCQ()
	for from := 0; ; {
		held := s.unread[q]
		if i := slices.IndexFunc(held[from:], func(e cq.Entry) bool { return e.ID == id }); i >= 0 {
			entry := held[from+i]
			s.unread[q] = slices.Delete(held, from+i, from+i+1)
			return entry
		}
		var more [16]cq.Entry
		n, err := q.Wait(s.Ctx, more[:])
		if err != nil {
			s.t.Fatalf("waiting for entry %d: %v; stats %+v", id, err, s.Stats())
		}
		s.unread[q], from = append(held, more[:n]...), len(held)
	}
}

// Want is Next for an entry that must have the given error, or none.
func (s *Side) Want(id uint64, want error) cq.Entry {
	s.t.Helper()
	entry := s.Next(id)
	if !errors.Is(entry.Err, want) {
		s.t.Fatalf("entry %d (%v, %d bytes): got error %v, want %v", id, entry.Flags, entry.Len, entry.Err, want)
	}
	return entry
}

// wantMessage receives the next untagged message, which must have these bytes.
func (s *Side) wantMessage(want []byte) {
	s.t.Helper()
	Same(s.t, s.Run(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}).Buf, want)
}

// cancel cancels an operation that cannot have completed.
func (s *Side) cancel(id uint64) cq.Entry {
	s.t.Helper()
	linktest.Equal(s.t, "operations that Cancel found", s.Cancel(id), 1)
	return s.Want(id, rxd.ErrCanceled)
}

// WantNoEntry checks that no entry is waiting to be taken.
func (s *Side) WantNoEntry() {
	s.t.Helper()
	var more [1]cq.Entry
	if held := append(s.unread[s.RxCQ()], more[:s.RxCQ().Read(more[:])]...); len(held) > 0 {
		e := held[0]
		s.t.Fatalf("unexpected entry %d (%v, %d bytes, error %v)", e.ID, e.Flags, e.Len, e.Err)
	}
}

// Sync returns once the other side has seen all that was posted before. It
// uses a read under a wrong key, which needs nothing of the other application.
func (s *Side) Sync() {
	s.t.Helper()
	s.Fail(rxd.Op{Kind: rxd.OpRead, Key: 0xbad}, rxd.ErrAccess)
}

// Expose registers mem until the test ends.
func (s *Side) Expose(mem []byte, access rxd.Access) *rxd.Region {
	s.t.Helper()
	r, err := s.Register(mem, access)
	Must(s.t, err)
	s.t.Cleanup(func() { _ = r.Close() })
	return r
}

// Snapshot returns a copy of a region's memory.
func Snapshot(r *rxd.Region) (b []byte) {
	r.Do(func(mem []byte) { b = slices.Clone(mem) })
	return b
}
