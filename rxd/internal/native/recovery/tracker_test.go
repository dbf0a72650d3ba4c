package recovery

import (
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

const (
	start = clock.Instant(time.Hour)
	trip  = 400 * time.Microsecond
	size  = 1000
)

// A sender is a Tracker whose note is the number of each record's first packet.
type sender struct {
	Tracker[int]
	t   *testing.T
	now clock.Instant
}

// newSender returns one that has sent some Data packets a round trip ago.
func newSender(t *testing.T, packets int) *sender {
	s := &sender{t: t, now: start}
	for range packets {
		s.send(Data)
	}
	s.now = s.now.Add(trip)
	return s
}

func (s *sender) send(kind Kind) { s.sendRun(kind, 1) }

func (s *sender) sendRun(kind Kind, count int) {
	r := s.Begin()
	r.Ranges = int(s.Next)
	s.OnSent(s.now, r, kind, size, count)
}

// A report is a Report with the fates.
type report struct {
	Report
	Acked []Packets[int]
	Late  []latePacket
}

type latePacket struct {
	number unit.PacketNumber
	kind   Kind
}

func (s *sender) ack(lo, hi uint64) (r report) {
	r.Report = s.OnAck(s.now, s.now, &wire.Ack{Ranges: []wire.Range{{Lo: lo, Hi: hi}}},
		func(p Packets[int]) { r.Acked = append(r.Acked, p) },
		func(number unit.PacketNumber, kind Kind) { r.Late = append(r.Late, latePacket{number, kind}) })
	return r
}

func (s *sender) wantLost(why string, want ...int) {
	s.t.Helper()
	var got []int
	for p, ok := s.NextLost(s.now); ok; p, ok = s.NextLost(s.now) {
		got = append(got, p.Ranges+p.From)
	}
	if !slices.Equal(got, want) {
		s.t.Fatalf("%s: lost %v, want %v", why, got, want)
	}
}

func TestEachPacketIsAckedOnce(t *testing.T) {
	s := newSender(t, 2)
	s.send(Untracked)
	s.send(MTUProbe)
	if r := s.ack(0, 4); len(r.Acked) != 3 || r.Bytes != 2*size || s.InFlight != 0 {
		t.Errorf("%d packets and %d bytes were acked, want 3 and %d", len(r.Acked), r.Bytes, 2*size)
	}
	if r := s.ack(0, 2); len(r.Acked) != 0 || r.Newest {
		t.Errorf("an old ack reported %+v, want nothing", r)
	}
	if s.HasSent(&wire.Ack{Ranges: []wire.Range{{Hi: 5}}}) {
		t.Error("an ack of packet 4 passes, though it was never sent")
	}
}

func TestLossByCountAndThenByTime(t *testing.T) {
	s := newSender(t, 5)
	s.ack(4, 5)
	s.wantLost("three or more have overtaken these", 0, 1)
	s.now = s.now.Add(trip/4 - 1)
	s.wantLost("the others may only be late")
	s.now = s.LossCheckAt
	s.wantLost("their time is up", 2, 3)
}

func TestLatePacketWidensTheReorderWindow(t *testing.T) {
	s := newSender(t, 5)
	s.ack(1, 5)
	s.wantLost("it was overtaken", 0)
	s.now = s.now.Add(time.Millisecond)
	if r := s.ack(0, 5); !slices.Equal(r.Late, []latePacket{{0, Data}}) {
		t.Fatalf("late: %v, want packet 0", r.Late)
	}
	for range 5 {
		s.send(Data)
	}
	s.now = s.now.Add(trip)
	s.ack(6, 10)
	s.now = s.now.Add(time.Millisecond)
	s.wantLost("a packet has been this late before")
	s.now = s.LossCheckAt
	s.wantLost("none has been this late", 5)
}

// A probe waits for the reorder window. If its ack could widen the window, each lost ack would put off the next probe.
func TestLostAckDoesNotWidenTheReorderWindow(t *testing.T) {
	for _, givenUp := range []bool{false, true} {
		s := newSender(t, 5)
		s.ack(1, 5)
		if givenUp {
			s.wantLost("it was overtaken", 0)
		}
		s.now = s.now.Add(20 * time.Millisecond) // Packet 0 arrives, and its ack is lost.
		s.send(Ping)
		s.now = s.now.Add(trip)
		s.ack(0, 6)
		if got := s.reorder.window; got != AckDelay {
			t.Errorf("given up %v: the window is %v, want %v", givenUp, got, AckDelay)
		}
	}
}

func TestSlightReorderingLetsAWideWindowShrink(t *testing.T) {
	var s reorderState
	s.widen(maxReorder)
	for range 10 * calmLosses {
		s.remember(lostPacket{})
		s.widen(time.Millisecond)
	}
	if s.window < time.Millisecond || s.window > 3*time.Millisecond {
		t.Errorf("the window is %v where packets come 1ms late", s.window)
	}
}

func TestProbesBackOffAndCarryDataOnlyAfterALoss(t *testing.T) {
	s := newSender(t, 7)
	if _, ok := s.StartProbe(s.now); ok || s.ProbeAt(time.Second, false) != 0 {
		t.Fatal("on a clean short path a probe has data, or its timer runs while it is due")
	}
	s.ack(1, 5)
	s.wantLost("it was overtaken", 0)
	for i, want := range []int{5, 6, -1, -1} {
		if wait := s.ProbeAt(time.Second, false).Sub(s.now); wait != ProbeTimeout(&s.RTT)<<i {
			t.Fatalf("probe %d waits %v, want %v", i, wait, ProbeTimeout(&s.RTT)<<i)
		}
		s.now = s.ProbeAt(time.Second, false)
		s.OnTimeout()
		got := -1
		if p, ok := s.StartProbe(s.now); ok {
			got = p.Ranges
		}
		if got != want || s.IsLastDataProbe(s.now) != (i == dataProbes-1) {
			t.Fatalf("probe %d resends %d, want %d; or it is wrongly the last with data", i, got, want)
		}
		s.send(Ping)
	}
	wasOutage := s.InOutage()
	s.ack(5, 6)
	if !wasOutage || s.Timeouts != 0 {
		t.Errorf("an ack left %d timeouts, and an outage before it is %v; want the end of one", s.Timeouts, wasOutage)
	}
}

func TestProbeTimeoutFollowsTheRoundTrip(t *testing.T) {
	const long = 50 * time.Millisecond
	var s Tracker[int]
	if got := ProbeTimeout(&s.RTT); got != minProbeTimeout {
		t.Errorf("with no delay the timeout is %v, want %v", got, minProbeTimeout)
	}
	for range 100 {
		s.RTT.AddTotal(long)
	}
	if got := ProbeTimeout(&s.RTT); got <= long || got > long*3/2 {
		t.Errorf("a steady %v gives a timeout of %v", long, got)
	}
	for i := range 100 {
		s.RTT.AddTotal(long/2 + long*time.Duration(i%2))
	}
	if got := ProbeTimeout(&s.RTT); got < 2*long {
		t.Errorf("with jitter the timeout is %v, want at least %v", got, 2*long)
	}
}

func TestOurOwnFlushIsNoPartOfTheRoundTrip(t *testing.T) {
	s := newSender(t, 1)
	s.Stamp(start.Add(trip / 4))
	s.ack(0, 1)
	if got := s.RTT.Smoothed; got != trip*3/4 || s.stampedTo != s.Next {
		t.Errorf("the round trip is %v, want %v", got, trip*3/4)
	}
}

func TestAbandonedPathHasNoTimers(t *testing.T) {
	s := newSender(t, 3)
	s.ack(1, 2)
	s.wantLost("it may only be late")
	var got []int
	for p, ok := s.NextAbandoned(); ok; p, ok = s.NextAbandoned() {
		got = append(got, p.Ranges+p.From)
	}
	if !slices.Equal(got, []int{0, 2}) || s.LossCheckAt != 0 || s.ProbeAt(time.Second, false) != 0 {
		t.Errorf("it gave up %v, want [0 2] and no timer", got)
	}
}
