package main

import (
	"math"
	"testing"
)

func TestStolenSince(t *testing.T) {
	start := parseCoreTime("cpu  100 0 50 800 10 0 20 20 7 0\ncpu0 1 1 1 1 1 1 1 1 1 1\n")
	for stat, want := range map[string]float64{
		"cpu  200 0 80 820 10 0 20 70 99 0\n": 25,
		"cpu  100 0 50 800 10 0 20 20 7 0\n":  0,
		"cpu  200 0 80 820\n":                 0,
		"cpu  200 0 80 820 10 0 20 x\n":       0,
		"":                                    0,
	} {
		if got := parseCoreTime(stat).stolenSince(start); got != want {
			t.Errorf("%q: %v%% stolen, want %v%%", stat, got, want)
		}
	}
}

func FuzzParseCoreTime(f *testing.F) {
	f.Add("cpu  100 0 50 800 10 0 20 20 7 0\n", "cpu  90 0 50 800 10 0 20 30 7 0\n")
	f.Fuzz(func(t *testing.T, before, stat string) {
		now := parseCoreTime(stat)
		if now.stolenSince(now) != 0 {
			t.Errorf("%q: something was stolen in no time", stat)
		}
		if v := now.stolenSince(parseCoreTime(before)); math.IsNaN(v) || math.IsInf(v, 0) {
			t.Errorf("%q, then %q: %v%% stolen, which JSON cannot hold", before, stat, v)
		}
	})
}

func TestUndisturbed(t *testing.T) {
	for _, c := range []struct {
		stolen     []float64
		retries    int
		runs, kept int
	}{
		{[]float64{0, 0}, 3, 1, 1},
		{[]float64{40, 9, 2, 0}, 3, 3, 3},
		{[]float64{40, 9, 20, 0}, 2, 3, 2},
		{[]float64{40, 0}, 0, 1, 1},
	} {
		runs := 0
		m, err := undisturbed(c.retries, func() (metrics, error) {
			runs++
			return metrics{stolen: c.stolen[runs-1], trips: float64(runs)}, nil
		})
		if err != nil || runs != c.runs || int(m[trips]) != c.kept {
			t.Errorf("%+v: kept run %v of %d (%v)", c, m[trips], runs, err)
		}
	}
}
