package diag

import (
	"math"
	"time"

	hdrhistogram "github.com/HdrHistogram/hdrhistogram-go"
)

// Times is a distribution of round trips. Percentiles have three figures; the
// rest is exact.
type Times struct {
	Min, Max time.Duration
	sum      time.Duration
	hist     *hdrhistogram.Histogram
}

const longestTime = time.Hour

func newTimes() *Times { return &Times{hist: hdrhistogram.New(1, int64(longestTime), 3)} }

func (t *Times) add(d time.Duration) {
	if t.hist.TotalCount() == 0 {
		t.Min = d
	}
	t.Min, t.Max, t.sum = min(t.Min, d), max(t.Max, d), t.sum+d
	_ = t.hist.RecordValue(int64(min(d, longestTime))) // it is in range
}

// Mean returns the average, or zero of no times.
func (t *Times) Mean() time.Duration { return t.sum / time.Duration(max(t.hist.TotalCount(), 1)) }

// Percentile returns the time that p percent of the round trips did not exceed.
func (t *Times) Percentile(p float64) time.Duration {
	return min(max(time.Duration(t.hist.ValueAtPercentile(p)), t.Min), t.Max)
}

// A Bucket counts the times up to a bound, and above that of the one before.
type Bucket struct {
	UpTo  float64 `json:"up_to_us"`
	Count int64   `json:"count"`
}

// Buckets divides the range of the times into at most n equal ratios.
func (t *Times) Buckets(n int) []Bucket {
	n = int(min(int64(n), t.hist.TotalCount()))
	if n == 0 {
		return nil
	}
	low := float64(max(t.Min, 1))
	buckets := make([]Bucket, n)
	for i := range buckets {
		buckets[i].UpTo = math.Round(low*math.Pow(float64(t.Max)/low, float64(i+1)/float64(n))) / 1e3
	}
	i := 0
	for _, bar := range t.hist.Distribution() {
		for i < n-1 && float64(bar.From)/1e3 > buckets[i].UpTo {
			i++
		}
		buckets[i].Count += bar.Count
	}
	return buckets
}
