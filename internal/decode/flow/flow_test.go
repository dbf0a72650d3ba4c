package flow

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

const us, ms = time.Microsecond, time.Millisecond

func feed(t testing.TB, a *Analyzer, files ...pcap.File) time.Duration {
	t.Helper()
	d, err := decode.NewDecoder(decode.Options{}, files...)
	for err == nil {
		var p *decode.Packet
		p, err = d.Next()
		if err == nil {
			a.Add(p)
		}
	}
	if !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	return d.Totals().Duration
}

// analyze returns the one flow that some datagrams must make.
func analyze(t *testing.T, ds []dt.Datagram) (*Report, []string) {
	t.Helper()
	a := NewAnalyzer(true)
	r := onlyFlow(t, a.Finish(feed(t, a, pcap.File{Reader: bytes.NewReader(dt.File(ds))})))
	return r, a.Warnings()
}

func onlyFlow(t *testing.T, reports []*Report) *Report {
	t.Helper()
	if len(reports) != 1 {
		t.Fatalf("got %d flows, want 1: %v", len(reports), reports)
	}
	return reports[0]
}

// A talk is a script with the steps that many tests share.
type talk struct{ *dt.Script }

func newTalk() talk { return talk{dt.NewScript("10.0.0.1:1", "10.0.0.2:2")} }

func (s talk) message(n uint64) { s.A.Send(s.A.Records(dt.Record(wire.Message, n))) }

// exchange sends n messages, each acknowledged after 100 µs.
func (s talk) exchange(n int) {
	for range n {
		s.message(100)
		s.Wait(100 * us)
		s.B.AckAll()
	}
}

// retry repeats a step n times, 100 ms apart.
func (s talk) retry(n int, step func()) {
	for range n {
		step()
		s.Wait(100 * ms)
	}
}

// sameHello sends the first Hello of an opening again, and its answer.
func (s talk) sameHello() {
	s.A.Packet(wire.Header{Type: wire.TypeHello, Number: 7}, (&wire.Hello{Message: (&wire.Params{MaxMTU: 9000}).Append(nil)}).Append(nil))
	s.B.Packet(wire.Header{Type: wire.TypeRetry, Session: 7}, bytes.Repeat([]byte{1}, wire.CookieLen))
}

// pingAlone sends a ping, and an ack of that packet only.
func (s talk) pingAlone() {
	n := s.A.Send(dt.Ping)
	s.B.Send(dt.Ack(n, n+1))
}

// marked sends an ack of everything, with a count of ECN marks.
func (s talk) marked(n uint64) {
	ack := wire.Ack{Marked: n, Ranges: []wire.Range{{Hi: s.A.Next}}}
	s.B.Send(ack.Append(nil, 1000))
}

func (s talk) resend() { s.A.Send(dt.Body(true, 0, 0, 100)) }

func (s talk) reset() { s.B.Packet(wire.Header{Type: wire.TypeReset, Number: s.A.Session}, nil) }

func (s talk) credit(limit uint64, flags wire.Flags) {
	s.B.AckAll(s.B.Records(wire.Record{Op: wire.Op{Kind: wire.Credit, Len: limit, Flags: flags}}))
}

func (s talk) block() { s.A.AckAll(s.A.Records(dt.Record(wire.Blocked, 0))) }

// repeat sends again the packet that is back from the end.
func (s talk) repeat(back int) {
	d := s.Datagrams[len(s.Datagrams)-back]
	d.At = s.Now
	s.Datagrams = append(s.Datagrams, d)
}

func (s talk) fabricExchange(n int) {
	for range n {
		s.A.FabricSend(100)
		s.Wait(100 * us)
		s.B.FabricAck(s.A.Next)
	}
}

func (s talk) report(state fiwire.State) {
	r := fiwire.Report{State: state, Status: wire.BadKey}
	s.B.Fabric(fiwire.Packet{Type: fiwire.TypeAck, Seq: s.A.Next, Payload: r.Append(nil)})
}

type findingCase struct {
	play func(talk)
	kind Kind // empty: there must be no finding
	text string
}

func checkFindings(t *testing.T, start func(talk), cases map[string]findingCase) {
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			s := newTalk()
			start(s)
			c.play(s)
			r, _ := analyze(t, s.Datagrams)
			if f := r.Findings; c.kind == "" && len(f) > 0 || c.kind != "" && (len(f) != 1 || f[0].Kind != c.kind || !strings.Contains(f[0].Text, c.text)) {
				t.Errorf("want only %q with %q, got\n%v", c.kind, c.text, r)
			}
		})
	}
}

func TestFindingsAtOpening(t *testing.T) {
	checkFindings(t, func(talk) {}, map[string]findingCase{
		"no answer":        {func(s talk) { s.retry(4, func() { s.A.Hello(0) }) }, NeverAnswered, "10.0.0.2:2 never answered 4 packets in 300 ms"},
		"capture ends now": {func(s talk) { s.A.Hello(0) }, "", ""},
		"late listener":    {func(s talk) { s.retry(5, func() { s.A.Hello(0) }); s.A.Open(false) }, Silence, "answered nothing for 500 ms"},
		"refusal": {func(s talk) {
			s.B.Packet(wire.Header{Type: wire.TypeRefuse, Session: s.A.Hello(0), Number: uint64(wire.RefusedWrongSecret)}, nil)
		}, Refused, "secrets most likely differ"},
		"unfinished TLS": {func(s talk) {
			s.A.Raw(new(wire.Fragment).AppendPacket(nil, wire.Header{Number: s.A.Hello(0)}))
			s.B.Raw(new(wire.Fragment).AppendPacket(nil, wire.Header{Session: 1, Number: 2}))
		}, TLSUnfinished, "the session never opened: the TLS handshake began"},
		"finished TLS": {func(s talk) {
			s.A.Raw(new(wire.Fragment).AppendPacket(nil, wire.Header{Number: s.A.Hello(0)}))
			s.A.Open(true)
		}, "", ""},
		"one direction": {func(s talk) {
			s.A.Open(false)
			s.exchange(5)
			s.Datagrams = slices.DeleteFunc(s.Datagrams, func(d dt.Datagram) bool { return d.Src == s.B.Addr })
		}, OneWay, "only one direction"},
		"replies are lost":            {func(s talk) { s.retry(7, s.sameHello) }, RepliesLost, "replies do not reach 10.0.0.1:1: it repeated the same opening 6 times"},
		"replies are slow":            {func(s talk) { s.retry(7, s.sameHello); s.A.Open(false) }, "", ""},
		"libfabric, replies are lost": {func(s talk) { s.retry(7, s.A.FabricOpen) }, RepliesLost, "the same opening"},
		"begun mid-session":           {func(s talk) { s.A.Open(false); s.exchange(50); s.Datagrams = s.Datagrams[51:] }, "", ""},
		"both open at once": {func(s talk) {
			s.B.Handshake(0, 0, 99)
			s.B.Session = 99
			s.B.Send(dt.Ping)
			s.A.Open(false)
			s.exchange(5)
		}, "", ""},
		"libfabric, no answer": {func(s talk) {
			s.retry(3, func() { s.A.Fabric(fiwire.Packet{Type: fiwire.TypeRTS, RTSAddr: 1}) })
		}, NeverAnswered, "libfabric wire"},
	})
}

func TestNativeFindings(t *testing.T) {
	// lossy sends 100 messages, and every tenth meets a fate.
	lossy := func(s talk, fate func() (arrives bool)) {
		from := uint64(0)
		for i := range 100 {
			s.message(100)
			if i%10 == 0 && !fate() {
				from = s.A.Next
				s.resend()
			}
			s.B.Send(dt.Ack(from, s.A.Next))
		}
	}
	// oversize sends 4 packets that vanish, each followed by one of 1372 bytes that arrives.
	oversize := func(s talk, frames []byte) {
		for range 4 {
			s.A.Send(frames)
			n := s.A.Send(dt.Body(true, 0, 0, 1343))
			s.B.Send(dt.Ack(n, n+1))
		}
	}
	checkFindings(t, func(s talk) { s.A.Open(false); s.exchange(10) }, map[string]findingCase{
		"idle, then goodbye": {func(s talk) { s.Wait(time.Minute); s.exchange(1); s.A.Send(dt.Goodbye); s.reset() }, "", ""},
		"goodbye unanswered": {func(s talk) { s.retry(9, func() { s.A.Send(dt.Goodbye) }) }, "", ""},
		"reopened after goodbye or lapse": {func(s talk) {
			s.A.Send(dt.Goodbye)
			s.A.Open(false)
			s.Wait(time.Minute)
			s.A.Open(false)
		}, "", ""},
		"server restarts": {func(s talk) {
			s.Wait(2100*ms - s.Now)
			s.message(1)
			s.reset()
			s.A.Handshake(s.A.Session, 0, 0)
			s.A.Open(false)
			s.exchange(3)
		}, Restarted, "10.0.0.2:2 restarted at 2.1 s"},
		"client restarts": {func(s talk) { s.A.Open(false); s.exchange(3) }, Restarted, "10.0.0.1:1 restarted"},
		"stale reset":     {func(s talk) { s.reset(); s.A.Handshake(s.A.Session, s.A.Session, 0) }, "", ""},
		"pause":           {func(s talk) { s.retry(4, s.resend); s.B.AckAll() }, Silence, "answered nothing for 400 ms"},
		"short pause":     {func(s talk) { s.retry(2, s.resend); s.B.AckAll() }, "", ""},
		"death":           {func(s talk) { s.retry(6, s.resend) }, StoppedAnswering, "ignored 6 tries over 500 ms"},
		"credit": {func(s talk) {
			s.block()
			s.credit(1, wire.Tight)
			s.block()
			s.B.AckAll()
			s.Wait(340 * ms)
			s.credit(1<<20, 0)
		}, CreditStall, "10.0.0.1:1 stalled 340 ms waiting for credit"},
		"credit never comes": {func(s talk) { s.block(); s.B.AckAll(); s.Wait(time.Second); s.A.Send(dt.Goodbye) }, CreditStall, "never came"},
		"small messages announced for want of credit": {func(s talk) {
			s.block()
			s.credit(1, wire.Tight)
			id := s.A.Lanes[wire.Requests]
			s.A.Send(s.A.Records(dt.Record(wire.Announce, 1000)))
			s.block()
			s.B.AckAll()
			s.Wait(340 * ms)
			s.B.AckAll(s.B.Records(wire.Record{Op: wire.Op{Kind: wire.Grant, Len: 1000}, ID: id}, dt.Record(wire.Credit, 1<<20)))
		}, CreditStall, "stalled 340 ms waiting for credit at 1.05 ms: "},
		"Blocked crosses Credit": {func(s talk) { s.credit(1<<20, 0); s.block(); s.exchange(1); s.Wait(time.Second); s.credit(2<<20, 0) }, "", ""},
		"no receive": {func(s talk) {
			id := s.A.Lanes[wire.Requests]
			s.A.Send(s.A.Records(dt.Record(wire.Announce, 1<<20)))
			s.B.AckAll()
			s.Wait(200 * ms)
			s.B.AckAll(s.B.Records(wire.Record{Op: wire.Op{Kind: wire.Grant, Len: 1 << 20}, ID: id}))
		}, ReceiveStall, "stalled 200 ms waiting for a receive"},
		"bad key": {func(s talk) {
			s.B.AckAll(s.B.Records(wire.Record{Op: wire.Op{Kind: wire.Reply}, Status: wire.BadKey}))
		}, Rejected, "rejected 1 operation, the first at 1.05 ms: no open region"},
		"the base size never arrives": {func(s talk) {
			for range 8 {
				s.A.Send(dt.Body(true, 0, 0, 1171))
				s.pingAlone()
			}
		}, MTU, "no packet of 1200 bytes or more (1228 with IP and UDP headers) arrives at 10.0.0.2:2: 8 were lost, and the largest that arrived had 13"},
		"one burst of the base size is lost": {func(s talk) {
			for range 20 {
				s.A.Send(dt.Body(true, 0, 0, 1171))
			}
			s.pingAlone()
		}, Loss, "20 of"},
		"acks are lost": {func(s talk) { s.retry(8, func() { s.resend(); s.B.AckAll() }) }, RepliesLost, "it repeated data 7 times"},
		"the peer sends but cannot hear": {func(s talk) {
			s.retry(6, func() { s.resend(); s.B.Send(dt.Ping); s.A.AckAll() })
		}, RepliesLost, "do not reach 10.0.0.2:2, which goes on sending"},
		"needless resends now and then": {func(s talk) { s.retry(8, func() { s.exchange(1); s.resend(); s.B.AckAll() }) }, "", ""},
		"acks report marks":             {func(s talk) { s.marked(2); s.marked(5); s.marked(4) }, ECN, "5 of 13 packets to 10.0.0.2:2"},
		"marks from before the capture": {func(s talk) { s.Datagrams = nil; s.message(1); s.marked(500) }, "", ""},
		"probes vanish":                 {func(s talk) { oversize(s, dt.Probe(1380)) }, MTU, "packets of 1380 bytes or more (1408 with IP and UDP headers) never arrive at 10.0.0.2:2, and those of 1372 do: 4 were lost"},
		"the MTU falls":                 {func(s talk) { s.A.Send(dt.Probe(1472)); s.B.AckAll(); oversize(s, dt.Body(false, 0, 0, 1443)) }, MTU, "packets of 1472 bytes or more (1500 with IP and UDP headers) never arrive at 10.0.0.2:2, and those of 1372 do: 4 were lost; 4 of them had data"},
		"large ones recover":            {func(s talk) { oversize(s, dt.Probe(1472)); n := s.A.Send(dt.Probe(1472)); s.B.Send(dt.Ack(n, n+1)) }, "", ""},
		"loss past the point":           {func(s talk) { lossy(s, func() bool { return false }) }, Loss, "10 of 123 packets to 10.0.0.2:2 (8.1%) were lost, past"},
		"loss before it":                {func(s talk) { lossy(s, func() bool { s.Lose(); return false }) }, Loss, "10 of 123 packets to 10.0.0.2:2 (8.1%) were lost, before"},
		"capture drops":                 {func(s talk) { s.resend(); lossy(s, func() bool { s.Lose(); return true }) }, "", ""},
		"duplicates":                    {func(s talk) { lossy(s, func() bool { s.repeat(1); return true }) }, Duplication, "10 of"},
		"reordered before the point": {func(s talk) {
			lossy(s, func() bool { s.message(1); slices.Reverse(s.Datagrams[len(s.Datagrams)-2:]); return true })
		}, Reordering, "10 of"},
		"overtaken at another port": {func(s talk) {
			lossy(s, func() bool {
				s.message(1)
				last := s.Datagrams[len(s.Datagrams)-2:]
				slices.Reverse(last)
				last[0].Src = netip.AddrPortFrom(s.A.Addr.Addr(), 999)
				return true
			})
		}, "", ""},
		"reordered past it": {func(s talk) {
			lossy(s, func() bool { s.message(1); s.B.Send(dt.Ack(s.A.Next-1, s.A.Next)); return true })
		}, Reordering, "10 of"},
	})
}

func TestEncryptedFindingsWithoutKeys(t *testing.T) {
	checkFindings(t, func(s talk) { s.A.Open(true); s.exchange(10) }, map[string]findingCase{
		"goodbye":     {func(s talk) { s.A.Send(dt.Goodbye); s.reset() }, "", ""},
		"restart":     {func(s talk) { s.message(1); s.reset(); s.A.Handshake(s.A.Session, 0, 0) }, Restarted, "10.0.0.2:2"},
		"stale reset": {func(s talk) { s.reset(); s.A.Handshake(s.A.Session, s.A.Session, 0); s.exchange(1) }, "", ""},
		"death":       {func(s talk) { s.retry(6, s.resend) }, StoppedAnswering, ""},
		"pause":       {func(s talk) { s.message(100); s.retry(4, func() { s.A.Send(dt.Ping) }); s.B.AckAll() }, Silence, "answered nothing for 400 ms"},
		"keep-alives": {func(s talk) { s.retry(6, s.pingAlone) }, "", ""},
		"gaps":        {func(s talk) { s.A.Next += 5; s.exchange(1) }, Loss, "or the capture missed them"},
	})
}

func TestLibfabricFindings(t *testing.T) {
	checkFindings(t, func(s talk) { s.A.FabricOpen(); s.fabricExchange(10) }, map[string]findingCase{
		"repeated handshake": {func(s talk) { s.Wait(time.Second); s.A.FabricOpen(); s.A.Next = 10; s.fabricExchange(1) }, "", ""},
		"restart":            {func(s talk) { s.Wait(time.Second); s.A.FabricOpen(); s.fabricExchange(20) }, Restarted, "10.0.0.1:1 restarted at 1 s"},
		"restart with a new id": {func(s talk) {
			s.A.Fabric(fiwire.Packet{Type: fiwire.TypeRTS, RTSAddr: 1})
			s.B.Fabric(fiwire.Packet{Type: fiwire.TypeCTS, RTSAddr: 1, CTSAddr: 7})
			s.A.Next = 0
			s.fabricExchange(20)
		}, Restarted, "10.0.0.2:2 restarted"},
		"acks go back": {func(s talk) { s.Wait(time.Second); s.A.FabricSend(1); s.B.FabricAck(0) }, Restarted, "10.0.0.2:2 restarted"},
		"death":        {func(s talk) { s.A.FabricSend(1456); s.retry(5, func() { s.repeat(1) }) }, StoppedAnswering, "check the path's MTU"},
		"death, in a short capture": {func(s talk) {
			s.A.FabricSend(4)
			for i := range 7 {
				s.Wait(ms << i)
				s.repeat(1)
			}
		}, StoppedAnswering, "over 127 ms"},
		"large packet is stuck": {func(s talk) {
			s.A.FabricSend(1500)
			s.B.FabricAck(10)
			s.retry(4, func() { s.repeat(3); s.repeat(3); s.B.FabricAck(10) })
		}, MTU, "packets of 1472 bytes (1500 with"},
		"resends": {func(s talk) { s.A.FabricSend(1); s.retry(1, func() { s.B.FabricAck(11) }); s.repeat(2); s.repeat(1) }, "", ""},
		"many resends": {func(s talk) {
			for range 10 {
				s.fabricExchange(1)
				s.repeat(2)
			}
		}, Resends, "10 of 31"},
		"window 0": {func(s talk) { s.A.FabricSend(1); s.B.Fabric(fiwire.Packet{Type: fiwire.TypeAck, Seq: 10}) }, WindowClosed, "bad key"},
		"probes are not resends": {func(s talk) {
			for range 20 {
				s.A.Fabric(fiwire.Packet{Type: fiwire.TypeData, Seq: fiwire.ProbeSeq})
			}
		}, "", ""},
		"busy":            {func(s talk) { s.report(fiwire.Busy); s.Wait(340 * ms); s.B.FabricAck(10) }, CreditStall, "stalled 340 ms"},
		"refused":         {func(s talk) { s.report(fiwire.Refused); s.report(fiwire.Refused) }, Rejected, "1 operation"},
		"unknown session": {func(s talk) { s.report(fiwire.Unknown); s.report(fiwire.Unknown) }, Restarted, "10.0.0.2:2 restarted at 1.01 ms: "},
		"closed": {func(s talk) {
			s.report(fiwire.Closed)
			s.report(fiwire.Unknown)
			s.A.FabricOpen()
			s.fabricExchange(20)
		}, "", ""},
		"stale count": {func(s talk) {
			s.A.Fabric(fiwire.Packet{Type: fiwire.TypeFetch, Seq: 10, Size: 8, NumSegs: 3, NumTargets: 1, Targets: [4]wire.Span{{Len: 8}}, Payload: make([]byte, 8)})
		}, StaleSegments, "several segments"},
	})
}

func TestResentBytesCountOnce(t *testing.T) {
	s := newTalk()
	s.A.Open(false)
	one := dt.Encode(dt.Record(wire.Message, 100))
	lane := slices.Concat(one, one, one)
	s.A.Send(dt.Chunk(wire.Requests, false, 0, 0, 0, lane[:150]))
	s.A.Send(dt.Chunk(wire.Requests, false, 0, 150, 54, lane[150:]))
	s.Lose()
	s.A.Send(dt.Body(false, 9, 0, 1000))
	s.Wait(400 * us)
	s.A.Send(dt.Chunk(wire.Requests, true, 0, 50, 52, lane[50:])) // cut in another place
	s.A.Send(dt.Body(true, 9, 500, 700))
	s.Wait(100 * us)
	s.B.Send(dt.Ack(3, 6, 0, 2))

	r, _ := analyze(t, s.Datagrams)
	got := *r.Directions[0]
	want := Direction{
		From: End{Addr: s.A.Addr}, To: End{Addr: s.B.Addr}, Paths: 1, Packets: 7, WireBytes: got.WireBytes,
		Messages: 3, Bytes: 1500, Goodput: 8 * 1500 / 500e3, Resends: 2, Lost: 1,
		RoundTrips: 2, MinRTT: Micros(10 * us), MedianRTT: got.MedianRTT, TailRTT: got.TailRTT, MaxRTT: Micros(100 * us), Trace: got.Trace,
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestCaptureDropsAreAWarning(t *testing.T) {
	s := newTalk()
	s.A.Open(false)
	s.message(1)
	s.Lose()
	s.exchange(1)
	if r, w := analyze(t, s.Datagrams); r.Directions[0].Lost != 0 || len(w) != 1 || !strings.Contains(w[0], "lacks 1 packet") {
		t.Errorf("got warnings %q with\n%v", w, r)
	}
}

func TestRailsAndWildcardsStayInOneFlow(t *testing.T) {
	s := newTalk()
	s.A.Open(false)
	s.Datagrams[0].Src = netip.MustParseAddrPort("0.0.0.0:1")
	s.exchange(2)
	s.A.Addr, s.A.Path, s.A.Next = netip.MustParseAddrPort("10.0.1.1:1"), 1, 0
	s.B.Addr, s.B.Path, s.B.Next = netip.MustParseAddrPort("10.0.1.2:2"), 1, 0
	s.exchange(2)
	r, _ := analyze(t, s.Datagrams)
	if d := r.Directions[0]; d.From.String() != "10.0.0.1:1" || d.Paths != 2 || d.Messages != 4 || d.Duplicates != 0 || d.RoundTrips != 5 {
		t.Errorf("got\n%v", r)
	}
}

// A client that gets no answer tries other ports, and its tap has yet to learn its address.
func TestHellosFromSeveralPortsOfAWildcardStayInOneFlow(t *testing.T) {
	s := newTalk()
	s.A.Open(false)
	s.Datagrams[0].Src = netip.MustParseAddrPort("0.0.0.0:1")
	other := s.Datagrams[0]
	other.Src, other.At = netip.MustParseAddrPort("0.0.0.0:9"), us
	r, _ := analyze(t, slices.Insert(s.Datagrams, 1, other))
	if d := r.Directions[0]; d.From.String() != "10.0.0.1:1" || d.Packets != 4 {
		t.Errorf("got\n%v", r)
	}
}

func TestCaptureBegunAtRetriesToSeveralPortsHasOneFlow(t *testing.T) {
	s := newTalk()
	s.A.Open(false)
	other := s.Datagrams[1]
	other.Dst = netip.MustParseAddrPort("10.0.0.1:9")
	if r, _ := analyze(t, slices.Insert(s.Datagrams[1:], 1, other)); r.Directions[0].Packets != 4 {
		t.Errorf("got\n%v", r)
	}
}
