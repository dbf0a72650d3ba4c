package flow

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/udpfab/udpfab/internal/decode"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/wire"
)

// analyzeFiles returns the one flow in some files of raw IP.
func analyzeFiles(t *testing.T, captures ...[]dt.Frame) *Report {
	t.Helper()
	var files []pcap.File
	for _, frames := range captures {
		files = append(files, pcap.File{Reader: bytes.NewReader(dt.Format{}.Pcap(101, frames))})
	}
	a := NewAnalyzer(true)
	return onlyFlow(t, a.Finish(feed(t, a, files...)))
}

const oneWay = 150 * us

// bothEnds returns the captures that the two ends take of a transfer in which
// 10 packets are lost. The receiver's clock is ahead by skew.
func bothEnds(skew time.Duration, routed bool) (sender, receiver []dt.Frame) {
	s, lost := newTalk(), make(map[int]bool)
	s.A.Open(false)
	s.Wait(ms)
	var from uint64
	for range 10 {
		for i := range 10 {
			s.message(100)
			if i == 5 {
				lost[len(s.Datagrams)-1], from = true, s.A.Next
				s.resend()
			}
			s.Wait(2 * oneWay)
			s.B.Send(dt.Ack(from, s.A.Next))
			s.Wait(10 * ms)
		}
	}
	for i, d := range s.Datagrams {
		near, far := d.IP(), d.IP()
		if routed {
			far = dt.Routed(far)
		}
		if d.Src == s.B.Addr {
			sender, receiver = append(sender, dt.Frame{At: d.At, Data: far}), append(receiver, dt.Frame{At: d.At - oneWay + skew, Data: near})
			continue
		}
		sender = append(sender, dt.Frame{At: d.At, Data: near})
		if !lost[i] {
			receiver = append(receiver, dt.Frame{At: d.At + oneWay + skew, Data: far})
		}
	}
	// The script gives the handshake no time to travel, so it is left out.
	return sender[6:], receiver[6:]
}

func TestBothEndsReadLikeTheSendersCapture(t *testing.T) {
	for _, skew := range []time.Duration{0, 50 * us, -50 * us, 2 * ms, -2 * ms, 20 * ms, -20 * ms, 600 * ms, -600 * ms} {
		sender, receiver := bothEnds(skew, true)
		sameLinkSender, sameLinkReceiver := bothEnds(skew, false)
		want := analyzeFiles(t, sender).Directions[0]
		for name, files := range map[string][][]dt.Frame{
			"two files":            {receiver, sender},
			"two files, no router": {sameLinkSender, sameLinkReceiver},
			"merged":               {dt.InOrder(sender, receiver)},
		} {
			r := analyzeFiles(t, files...)
			d := r.Directions[0]
			if d.Packets != want.Packets || d.Lost != 10 || d.Reordered != 0 || d.MinRTT != Micros(2*oneWay) || d.MaxRTT != d.MinRTT ||
				len(r.Findings) != 1 || r.Findings[0].Kind != Loss {
				t.Errorf("%s, %v apart: want %d packets, 10 lost and round trips of 300 µs; got\n%v", name, skew, want.Packets, r)
			}
		}
	}
}

// AF_XDP sends one frame in 65,536 with the largest hop limit.
func TestARaisedHopLimitIsNoOtherPoint(t *testing.T) {
	const hopsAt, raise = 8, 255 - 64
	sender, receiver := bothEnds(2*ms, true)
	want := analyzeFiles(t, sender, receiver).String()
	wantMerged := analyzeFiles(t, dt.InOrder(sender, receiver)).String()
	for _, i := range []int{0, 1, 2, 40, 41} {
		sender, receiver := bothEnds(2*ms, true)
		packet := slices.Clone(sender[i].Data[20:])
		for _, fr := range slices.Concat(sender, receiver) {
			if bytes.Equal(fr.Data[20:], packet) {
				fr.Data[hopsAt] += raise
			}
		}
		if got := analyzeFiles(t, sender, receiver).String(); got != want {
			t.Errorf("packet %d, two files: got\n%swant\n%s", i, got, want)
		}
		if got := analyzeFiles(t, dt.InOrder(sender, receiver)).String(); got != wantMerged {
			t.Errorf("packet %d, merged: got\n%swant\n%s", i, got, wantMerged)
		}
	}
}

func TestCapturesThatCannotBeMatchedSaySo(t *testing.T) {
	sender, receiver := bothEnds(time.Hour, true)
	sameLinkSender, sameLinkReceiver := bothEnds(-2*ms, false)
	for want, r := range map[string]*Report{
		"clocks differ":            analyzeFiles(t, sender, receiver),
		"two captures were joined": analyzeFiles(t, dt.InOrder(sameLinkSender, sameLinkReceiver)),
	} {
		d := r.Directions[0]
		wrong := slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Kind != Loss && !strings.Contains(f.Text, want) })
		if wrong || !strings.Contains(findingsText(r), want) || d.RoundTrips+d.Reordered > 0 {
			t.Errorf("want %q, and no round trips or reordering; got\n%v", want, r)
		}
	}
}

func TestRotatedFilesInAnyOrderAreOneCapture(t *testing.T) {
	frames, _ := bothEnds(0, true)
	want := analyzeFiles(t, frames).String()
	if got := analyzeFiles(t, frames[151:], frames[:51], nil, frames[51:151]).String(); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestSessionThroughANAT(t *testing.T) {
	for name, c := range map[string]struct {
		side       int // that the NAT hides
		as         string
		copies     bool
		skip, late int
	}{
		"masquerade":                    {as: "10.0.2.254:999", copies: true},
		"service address":               {side: 1, as: "10.96.0.1:80", copies: true},
		"begun mid-session":             {as: "10.0.2.254:999", copies: true, skip: 6},
		"begun with both ways in queue": {as: "10.0.2.254:999", copies: true, skip: 6, late: 120},
		"only what enters the router":   {as: "10.0.2.254:999"},
	} {
		s := newTalk()
		s.A.Open(false)
		s.exchange(20)
		hidden, as := []netip.AddrPort{s.A.Addr, s.B.Addr}[c.side], netip.MustParseAddrPort(c.as)
		var in, out []dt.Frame
		for _, d := range s.Datagrams[c.skip:] {
			before, after := d, d
			if d.Src == hidden {
				after.Src = as
			} else {
				before.Dst = as
			}
			in = append(in, dt.Frame{At: d.At, Data: before.IP()})
			if c.copies {
				out = append(out, dt.Frame{At: d.At + time.Duration(c.late)*us, Data: dt.Routed(after.IP())})
			}
		}
		t.Run(name, func(t *testing.T) {
			r := analyzeFiles(t, dt.InOrder(in, out))
			bothShown := strings.Contains(r.String(), c.as) && strings.Contains(r.String(), hidden.String())
			if d := r.Directions[0]; len(r.Findings) > 0 || d.Messages != 20 || d.RoundTrips < 15 || c.copies && !bothShown {
				t.Errorf("got\n%v", r)
			}
		})
	}
}

func TestLossIsUnknownWhenTheAcksAreCut(t *testing.T) {
	sender, _ := bothEnds(0, true)
	a := NewAnalyzer(false)
	file := dt.Format{Snap: 20 + 8 + wire.HeaderLen + 2}.Pcap(101, sender)
	r := onlyFlow(t, a.Finish(feed(t, a, pcap.File{Reader: bytes.NewReader(file)})))
	if !r.Directions[0].LossUnknown || strings.Contains(r.String(), "0 lost") || !strings.HasPrefix(findingsText(r), "resends: 10 of") {
		t.Errorf("got\n%v", r)
	}
}

func TestCutTrainsHideNoAcks(t *testing.T) {
	s := newTalk()
	s.A.Open(false)
	s.B.Send(dt.Ping)
	s.A.AckAll()
	s.Wait(ms)
	for i := range uint64(20) {
		s.A.Send(dt.Body(false, 0, 1000+i*500, 500))
	}
	a := NewAnalyzer(false)
	file := dt.Format{Snap: 256}.File(dt.Trains(s.Datagrams))
	if r := onlyFlow(t, a.Finish(feed(t, a, pcap.File{Reader: bytes.NewReader(file)}))); r.Directions[0].Opaque == 0 || r.Directions[1].LossUnknown {
		t.Errorf("got\n%v", r)
	}
}

func TestReportFitsTheTerminal(t *testing.T) {
	s := talk{dt.NewScript("[2001:db8:1111:2222:3333:4444:5555:6666]:65000", "[2001:db8:1111:2222:3333:4444:5555:7777]:65001")}
	s.A.Open(true)
	s.exchange(3)
	s.retry(6, s.resend)
	r, _ := analyze(t, s.Datagrams)
	d := r.Directions[0]
	d.Packets, d.Resends, d.Reordered, d.Duplicates, d.Marked, d.Messages, d.Writes, d.Reads, d.Atomics = 1e12, 1e11, 1e10, 1e9, 1e9, 1e12, 1e12, 1e12, 1e12
	d.Translated = d.To
	for line := range strings.SplitSeq(r.String(), "\n") {
		if utf8.RuneCountInString(line) > decode.Columns {
			t.Errorf("too wide: %q", line)
		}
	}
}
