package flow

import (
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/wire"
)

func TestRangeSetMatchesAModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var set rangeSet
		var model [140]bool
		for range 40 {
			lo := rapid.Uint64Range(0, 128).Draw(t, "lo")
			hi := lo + rapid.Uint64Range(0, 8).Draw(t, "len")
			var want uint64
			for i := lo; i < hi; i++ {
				if !model[i] {
					model[i] = true
					want++
				}
			}
			if got := set.add(lo, hi, 100); got != want {
				t.Fatalf("adding [%d, %d) gave %d new, want %d; the set is %v", lo, hi, got, want, set)
			}
		}
		for i, in := range model {
			if (set.lacks(uint64(i), uint64(i+1)) == 0) != in {
				t.Fatalf("%v is wrong about %d", set, i)
			}
		}
	})
}

func TestQuantilesAreWithinTwoPercent(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		values := rapid.SliceOfN(rapid.Int64Range(100, 1<<62), 1, 50).Draw(t, "values")
		var h histogram
		for _, v := range values {
			h.add(time.Duration(v))
		}
		slices.Sort(values)
		if got, want := h.quantile(0.5), time.Duration(values[(len(values)-1)/2]); (got - want).Abs() > want/50 {
			t.Fatalf("the median is %v, want %v", got, want)
		}
	})
}

func TestThinningKeepsLonePointsAndAllBytes(t *testing.T) {
	var tr Trace
	for i := range 100_000 {
		tr.Sent.add(time.Duration(i)*us, 1, maxPoints)
		tr.Goodput.add(time.Duration(i)*us, 3)
	}
	tr.Sent.add(time.Second, 2, maxPoints)
	var sum uint64
	for _, n := range tr.Goodput.Bytes {
		sum += n
	}
	if p := tr.Sent.Points; len(p) > maxPoints || len(p) < maxPoints/3 || p[len(p)-1].Value != 2 || sum != 300_000 || len(tr.Goodput.Bytes) > maxBins {
		t.Errorf("%d points ending in %v; %d bytes in %d bins", len(p), p[len(p)-1], sum, len(tr.Goodput.Bytes))
	}
}

func heapInUse() uint64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return m.HeapAlloc
}

// The worst packets for memory are never acknowledged, and leave a gap in every table.
func TestMemoryIsBounded(t *testing.T) {
	for name, flowOf := range map[string]func(int) int{
		"one flow":         func(int) int { return 0 },
		"flows in turn":    func(i int) int { return i / 2000 },
		"too many at once": func(i int) int { return i % (MaxFlows + 100) },
	} {
		before, a := heapInUse(), NewAnalyzer(true)
		p := decode.Packet{Wire: decode.Native}
		p.Len, p.Dst = 100, netip.MustParseAddrPort("10.0.0.2:2")
		for i := range 300_000 {
			f, n := flowOf(i), &p.Native
			n.Version = wire.Version
			p.Src, p.Elapsed = netip.AddrPortFrom(p.Dst.Addr(), uint16(f+10)), time.Duration(i)*us
			n.Session, n.Number, n.Frames.Has = uint64(f+1), uint64(2*i), wire.HasRequests|wire.HasBody
			n.Frames.Requests = wire.Chunk{Offset: uint64(2 * i), Len: 1}
			n.Frames.Body = wire.Chunk{Stream: wire.MessageBody, ID: uint64(i), Len: 1}
			p.Copy, p.Place.Interface = false, 0
			a.Add(&p)
			if f%8 == 0 { // some flows are captured at two points
				p.Copy, p.Place.Interface = true, 1
				a.Add(&p)
			}
		}
		if mb := (heapInUse() - before) >> 20; mb > 52 {
			t.Errorf("%s: %d MiB in use", name, mb)
		} else {
			t.Logf("%s: %d MiB in use", name, mb)
		}
		if n, w := len(a.Finish(0)), a.Warnings(); n > MaxFlows || (n == MaxFlows) != (len(w) == 1) {
			t.Errorf("%s: %d flows, and warnings %q", name, n, w)
		}
	}
}

func TestMedianOfZerosIsZero(t *testing.T) {
	var h histogram
	for _, d := range []time.Duration{0, 0, ms} {
		h.add(d)
	}
	if got := h.quantile(0.5); got != 0 {
		t.Errorf("got %v", got)
	}
}
