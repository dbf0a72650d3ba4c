package recovery

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// A history lists the fates that a sender has reported, packet by packet.
type history struct{ acked, lost, probed, needless []int }

func (h *history) ack(s *sender, lo, hi uint64) {
	for _, p := range s.ack(lo, hi).Acked {
		for i := range p.Count {
			h.acked = append(h.acked, p.Ranges+p.From+i)
		}
		for range p.Probed() {
			h.needless = append(h.needless, len(h.lost))
		}
	}
	for p, ok := s.NextLost(s.now); ok; p, ok = s.NextLost(s.now) {
		h.lost = append(h.lost, p.Ranges+p.From)
	}
}

func (h *history) probe(s *sender) {
	if p, ok := s.StartProbe(s.now); ok {
		h.probed = append(h.probed, p.Ranges+p.From)
	}
}

func (h *history) equals(other *history) bool {
	return slices.Equal(h.acked, other.acked) && slices.Equal(h.lost, other.lost) &&
		slices.Equal(h.probed, other.probed) && slices.Equal(h.needless, other.needless)
}

func TestRunsMeetTheSameFatesAsSinglePackets(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		runs, singles := newSender(t, 1), newSender(t, 1)
		var got, want history
		for range 100 {
			count := min(1+random.IntN(MaxRun*5/4), MaxRun)
			runs.sendRun(Data, count)
			for range count {
				singles.send(Data)
			}
			runs.now = runs.now.Add(time.Duration(random.Int64N(int64(trip))))
			singles.now = runs.now
			for range random.IntN(4) {
				hi := uint64(runs.Next) - random.Uint64N(min(uint64(runs.Next), 3*MaxRun))
				lo := hi - 1 - random.Uint64N(min(hi, 2*MaxRun))
				got.ack(runs, lo, hi)
				want.ack(singles, lo, hi)
			}
			got.probe(runs)
			want.probe(singles)
			if !got.equals(&want) || runs.InFlight != singles.InFlight || runs.RTT != singles.RTT {
				t.Fatalf("seed %d: runs gave %v, and single packets %v", seed, got, want)
			}
		}
		if len(got.lost) == 0 || len(got.needless) == 0 {
			t.Fatalf("seed %d lost no packet, or probed for none in vain", seed)
		}
	}
}
