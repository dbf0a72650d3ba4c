package recovery

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

func (a *Acks) take(now clock.Instant, numbers ...uint64) {
	for _, n := range numbers {
		a.OnPackets(now, now, unit.PacketNumber(n), 1, wire.HasRequests, wire.AckWaitOf(AckDelay))
	}
}

func TestReplayWindowTakesNoNumberTwice(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	var a Acks
	var ack wire.Ack
	taken := map[uint64]bool{}
	for front := uint64(5000); front < 100_000; front += r.Uint64N(4) {
		back := r.Uint64N(1 << r.IntN(13))
		n := front - back
		switch duplicate := a.IsDuplicate(unit.PacketNumber(n)); {
		case !duplicate && taken[n]:
			t.Fatalf("%d was taken twice", n)
		case duplicate && !taken[n] && back < maxSeenRanges/2 && front%20_000 > 5000:
			t.Fatalf("%d was refused, only %d behind", n, back)
		case !duplicate:
			a.take(start, n)
			taken[n] = true
		}
		if len(a.seen) > maxSeenRanges {
			t.Fatalf("it keeps %d ranges", len(a.seen))
		}
		if front%20_000 < 4 && len(a.seen) > 0 {
			a.Fill(start, &ack)
			a.Trim()
		}
	}
}

func TestEachPacketIsReportedSeveralTimes(t *testing.T) {
	var a Acks
	var ack wire.Ack
	for round := range uint64(10) {
		a.take(start, 2*round)
		a.Fill(start.Add(time.Millisecond), &ack)
		var want []wire.Range
		for i := range min(round+1, ackRepeats) {
			want = append(want, wire.Range{Lo: 2 * (round - i), Hi: 2*(round-i) + 1})
		}
		if !slices.Equal(ack.Ranges, want) || ack.Hold != time.Millisecond || a.Owed() {
			t.Fatalf("ack %d is %+v, want %v", round, ack, want)
		}
	}
}

func TestWhenAnAckIsDue(t *testing.T) {
	for name, c := range map[string]struct {
		arrive func(*Acks)
		want   clock.Instant
	}{
		"a packet waits as it says": {func(a *Acks) { a.take(start, 0) }, start.Add(AckDelay)},
		"a later one adds no time":  {func(a *Acks) { a.take(start, 0); a.take(start+1000, 1) }, start.Add(AckDelay)},
		"but may take some away":    {func(a *Acks) { a.take(start, 0); a.OnPackets(start, start, 1, 9, wire.HasBody, wire.AckNow) }, start},
		"a gap does not wait":       {func(a *Acks) { a.take(start, 0, 2) }, start},
		"an ack gets none":          {func(a *Acks) { a.OnPackets(start, start, 5, 1, wire.HasAck, wire.AckNow) }, 0},
	} {
		var a Acks
		c.arrive(&a)
		if a.DueAt != c.want {
			t.Errorf("%s: it is due at %d, want %d", name, a.DueAt, c.want)
		}
	}
}
