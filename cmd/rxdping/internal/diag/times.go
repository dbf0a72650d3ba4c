package diag

import (
	"cmp"
	"math"
	"time"

	hdrhistogram "github.com/HdrHistogram/hdrhistogram-go"
)

// Times is a distribution of round trips. Percentiles have three figures; the
// rest is exact.
type Times struct {
	Min  Micros `json:"rtt_min_us"`
	Mean Micros `json:"rtt_mean_us"`
	P50  Micros `json:"rtt_p50_us"`
	P99  Micros `json:"rtt_p99_us"`
	P999 Micros `json:"rtt_p999_us"`
	Max  Micros `json:"rtt_max_us"`

	sum  time.Duration
	hist *hdrhistogram.Histogram
}

const longestTime = time.Hour

func newTimes() *Times { return &Times{hist: hdrhistogram.New(1, int64(longestTime), 3)} }

func (t *Times) add(d time.Duration) {
	us := InMicros(d)
	t.Min, t.Max, t.sum = min(cmp.Or(t.Min, us), us), max(t.Max, us), t.sum+d
	_ = t.hist.RecordValue(int64(min(d, longestTime))) // it is in range
}

// summarized fills in the mean and the percentiles. It returns nil for no times.
func (t *Times) summarized() *Times {
	if t.hist.TotalCount() == 0 {
		return nil
	}
	percentile := func(p float64) Micros {
		return min(max(InMicros(time.Duration(t.hist.ValueAtPercentile(p))), t.Min), t.Max)
	}
	t.Mean = InMicros(t.sum / time.Duration(t.hist.TotalCount()))
	t.P50, t.P99, t.P999 = percentile(50), percentile(99), percentile(99.9)
	return t
}

// A Bucket counts the times up to a bound, and above that of the one before.
type Bucket struct {
	UpTo  Micros `json:"up_to_us"`
	Count int64  `json:"count"`
}

// Buckets divides the range of the times into at most n equal ratios.
func (t *Times) Buckets(n int64) []Bucket {
	buckets := make([]Bucket, min(n, t.hist.TotalCount()))
	low := float64(max(t.Min, InMicros(1)))
	for i := range buckets {
		upTo := low * math.Pow(float64(t.Max)/low, float64(i+1)/float64(len(buckets)))
		buckets[i].UpTo = Micros(math.Round(upTo*1e3) / 1e3)
	}
	i := 0
	for _, bar := range t.hist.Distribution() {
		for i < len(buckets)-1 && InMicros(time.Duration(bar.From)) > buckets[i].UpTo {
			i++
		}
		buckets[i].Count += bar.Count
	}
	return buckets
}
