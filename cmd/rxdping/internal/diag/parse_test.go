package diag

import (
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/udpfab/udpfab/udpx"
)

func wantPrintable(t *testing.T, s string) {
	t.Helper()
	if !utf8.ValidString(s) || strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) }) {
		t.Fatalf("%q is not safe to print", s)
	}
}

func FuzzRequest(f *testing.F) {
	f.Add(startOf(Test{Mode: Bidir, Op: Send, Size: MaxSize, Window: MaxWindow, Verify: true}))
	f.Add(startOf(Test{Mode: RoundTrip, Op: Atomic, Size: AtomicSize, Window: 1}))
	f.Add([]byte(`{"version":4,"test":{"mode":"\u001b[2J","size":-1}}`))
	f.Add([]byte(`{"version":4,"mesh":{"count":1,"interval_ns":1000000,"timeout_ns":1,"peers":[{"addr":"[fe80::1%\u001b]:0"}]}}`))
	f.Fuzz(func(t *testing.T, b []byte) {
		r, err := parseRequest(tagStart, b)
		if err != nil {
			wantPrintable(t, err.Error())
			if n := len(encode(reply{Error: err.Error()})); n > maxRequest {
				t.Fatalf("the refusal has %d bytes", n)
			}
			return
		}
		if r.Mesh != nil {
			if err := r.Mesh.check(netip.AddrPort{}); err != nil {
				wantPrintable(t, err.Error())
			}
			return
		}
		if need := r.Test.memory(true); need < int64(r.Test.Size)+int64(r.Test.Window) {
			t.Fatalf("%+v would be charged %d bytes", r.Test, need)
		}
		if again, err := parseRequest(tagStart, encode(r)); err != nil || again != r {
			t.Fatalf("%+v came back as %+v, %v", r, again, err)
		}
	})
}

func FuzzReply(f *testing.F) {
	f.Add(encode(reply{Error: "\x1b]0;x\a"}))
	f.Add(encode(reply{Version: "\x1b", Links: []MeshLink{{Error: "\a"}}}))
	f.Add(encode(reply{Counters: Counters{Link: "\u009b2J", Trouble: Trouble{Drops: map[string]uint64{"\r": 1}}}}))
	f.Fuzz(func(t *testing.T, b []byte) {
		r, err := parseReply(b)
		if err != nil {
			wantPrintable(t, err.Error())
			return
		}
		wantPrintable(t, fmt.Sprint(r.Counters, r.Version, r.Links))
	})
}

// A sinkLink counts the bytes that are sent on it.
type sinkLink struct {
	udpx.Link
	sent int
}

func (l *sinkLink) Info() udpx.LinkInfo                    { return udpx.LinkInfo{Name: "sink"} }
func (l *sinkLink) Stats() udpx.LinkStats                  { return udpx.LinkStats{} }
func (l *sinkLink) Reserve(_ *udpx.Route, size int) []byte { return make([]byte, size) }
func (l *sinkLink) Commit(t udpx.Train)                    { l.sent += t.Len }

func FuzzDatagram(f *testing.F) {
	for k := kindPing; k <= kindStatus; k++ {
		b := make([]byte, 2*statusLen)
		header{kind: k, verify: true, seq: 1 << 63}.put(b)
		f.Add(b, uint16(statusLen))
		f.Add(b, uint16(statusLen))
	}
	link := new(sinkLink)
	r := newResponder(link).(*responder)
	f.Fuzz(func(t *testing.T, b []byte, segment uint16) {
		link.sent = 0
		r.answerTrain(&udpx.Packet{Data: b, Segment: int(segment)})
		if link.sent > len(b) {
			t.Fatalf("%d bytes drew %d", len(b), link.sent)
		}
		if _, ok := parseHeader(b); ok {
			parseStatus(b)
		}
	})
}

func TestTimes(t *testing.T) {
	times := newTimes()
	for i := 1000; i >= 1; i-- {
		times.add(time.Duration(i) * time.Microsecond)
	}
	times = times.summarized()
	for got, want := range map[Micros]float64{times.P50: 500, times.P99: 990, times.P999: 999} {
		if math.Abs(float64(got)-want) > want/500 {
			t.Errorf("a percentile is %v, want %v µs", got, want)
		}
	}
	if times.Min != 1 || times.Max != 1000 || times.Mean != 500.5 {
		t.Errorf("min %v, mean %v, max %v", times.Min, times.Mean, times.Max)
	}
	var counted int64
	for _, b := range times.Buckets(3) {
		counted += b.Count
		if math.Abs(float64(counted)-float64(b.UpTo)) > 1 {
			t.Errorf("%d times are up to %v", counted, b.UpTo)
		}
	}
	if counted != 1000 {
		t.Errorf("the buckets hold %d times", counted)
	}
}
