package flow

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

func request(number uint64, open callwire.Open) []byte {
	return dt.Segment(wire.Segment{ID: wire.StreamID(2 * number), Fin: !open.AwaitsAccept, Data: open.Append(nil)})
}

func answer(number uint64, status callwire.Status) []byte {
	return dt.Segment(wire.Segment{ID: wire.StreamID(2*number + 1), Fin: true, Data: status.Append(nil)})
}

// fillWindow opens a connection, and sends the 1000 bytes that its window takes.
func (s talk) fillWindow() {
	s.A.Send(dt.Status(wire.StreamStatus{Limit: 1000}))
	s.B.AckAll(dt.Status(wire.StreamStatus{ID: 1, Limit: 1000, Label: 77}))
	s.A.AckAll(dt.Segment(wire.Segment{Data: make([]byte, 1000)}), dt.Status(wire.StreamStatus{Limit: 1000, Blocked: true}))
}

func TestFindingsOfConnectionsAndCalls(t *testing.T) {
	get, moreRoom := callwire.Open{Method: []byte("Get\n")}, dt.Status(wire.StreamStatus{ID: 1, Limit: 2000, Label: 77})
	for name, c := range map[string]struct {
		play func(talk)
		want []string
	}{
		"a slow reader": {func(s talk) {
			s.fillWindow()
			s.B.AckAll()
			s.Wait(2 * time.Second)
			s.B.AckAll(moreRoom)
		}, []string{"10.0.0.1:1 stalled 2 s waiting for the reader of the connection from port 1100 (stream 0)"}},
		"a reader that never reads": {func(s talk) {
			s.fillWindow()
			s.B.AckAll()
			s.Wait(time.Second)
			s.A.Send(dt.Goodbye)
		}, []string{"10.0.0.2:2 never read on"}},
		"a quick reader far away": {func(s talk) {
			s.fillWindow()
			s.Wait(200 * ms)
			s.B.AckAll()
			s.B.AckAll(moreRoom)
		}, nil},
		"a slow method among quick ones": {func(s talk) {
			s.A.Send(request(0, get), request(1, callwire.Open{Method: []byte("Put")}), request(2, callwire.Open{Method: []byte("Watch"), AwaitsAccept: true}))
			s.B.AckAll(answer(1, callwire.Status{}))
			s.Wait(800 * ms)
			s.B.AckAll(answer(0, callwire.Status{}), answer(2, callwire.Status{}))
		}, []string{`a call of "Get\n" waited 800 ms for 10.0.0.2:2`}},
		"a failure that is resent": {func(s talk) {
			for range 2 {
				s.A.Send(request(0, get))
				s.B.AckAll(answer(0, callwire.Status{Outcome: callwire.Failed, Code: 5, Text: "no\x1b"}))
			}
		}, []string{`1 of 1 call of "Get\n" to 10.0.0.2:2 did not succeed, the first at 50 µs: failed with code 5 "no\x1b"`}},
		"a deadline": {func(s talk) {
			s.A.Send(request(0, get))
			s.B.AckAll()
			s.Wait(10 * ms)
			s.A.Send(dt.Status(wire.StreamStatus{Closed: true, Code: wire.CloseReset, Label: callwire.LabelExpired}))
		}, []string{"the caller's deadline passed"}},
		"a call that hangs": {func(s talk) {
			s.A.Send(request(0, get))
			s.B.AckAll()
			s.Wait(time.Second)
			s.pingAlone()
		}, []string{"and no answer came"}},
		"an answer that the capture missed": {func(s talk) {
			s.A.Send(request(0, get))
			s.B.AckAll(answer(0, callwire.Status{}))
			s.Lose()
			s.Wait(time.Second)
			s.B.AckAll()
			s.A.AckAll()
		}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			s := newTalk()
			s.A.Open(false)
			c.play(s)
			r, _ := analyze(t, s.Datagrams)
			if !slices.EqualFunc(r.Findings, c.want, func(f Finding, want string) bool { return strings.Contains(f.Text, want) }) {
				t.Errorf("want %q in:\n%v", c.want, r)
			}
		})
	}
}

func TestCallsAreReadHoweverTheyAreCutAndOrdered(t *testing.T) {
	reply := append(callwire.AppendHead(nil, callwire.KindMessage, 3000), make([]byte, 3000)...)
	reply = (&callwire.Status{Outcome: callwire.Failed, Text: "why", Details: strings.Repeat("d", 9000)}).Append(slices.Concat(reply, reply))
	ask := (&callwire.Open{Method: bytes.Repeat([]byte("m"), 200)}).Append(nil)
	for seed := range uint64(100) {
		s, random := newTalk(), rand.New(rand.NewPCG(seed, 0))
		s.A.Open(false)
		for id, data := range [][]byte{ask, reply} {
			var frames [][]byte
			for at := 0; at < len(data); {
				from, to := max(at-random.IntN(3), 0), min(at+1+random.IntN(len(data)/20), len(data))
				frames = append(frames, dt.Segment(wire.Segment{ID: wire.StreamID(id), Offset: uint64(from), Data: data[from:to], Fin: to == len(data)}))
				at = to
			}
			for _, i := range random.Perm(len(frames)) {
				[]*dt.Host{s.A, s.B}[id].Send(frames[i])
			}
		}
		a := NewAnalyzer(false)
		r := onlyFlow(t, a.Finish(feed(t, a, pcap.File{Reader: bytes.NewReader(dt.File(s.Datagrams))})))
		m := r.Directions[0].Methods
		if len(m) != 1 || len(m[0].Name) != 200 || m[0].failed.detail != `failed "why"` || r.Directions[1].Bytes != uint64(len(reply)) || a.heldBytes != 0 {
			t.Fatalf("seed %d, with %d bytes held:\n%v", seed, a.heldBytes, r)
		}
	}
}

func TestPrivateSessionsRunSideBySide(t *testing.T) {
	s := newTalk()
	var ends [6][2]dt.Host
	for i := range ends {
		initiator, responder := wire.WithPurpose(uint64(i+1)<<32, wire.ForPrivate, 0), uint64(i+1)<<40
		s.B.Packet(wire.Header{Type: wire.TypeWelcome, Sealed: true, Session: initiator, Number: responder}, make([]byte, 64))
		a, b := *s.A, *s.B
		a.Session, b.Session = responder, initiator
		a.Send(request(0, callwire.Open{Method: []byte("Get")}))
		b.Send(dt.Ack(0, 1))
		ends[i] = [2]dt.Host{a, b}
		s.Wait(ms)
	}
	for i := range ends {
		ends[i][1].Send(answer(0, callwire.Status{}))
	}
	r, _ := analyze(t, s.Datagrams)
	if m := r.Directions[1].Methods; len(r.Findings) > 0 || len(m) != 1 || m[0].Calls != 6 || m[0].Unfinished > 0 {
		t.Error(r)
	}
}

func TestCanceledAndRefusedCalls(t *testing.T) {
	s, get := newTalk(), callwire.Open{Method: []byte("Get")}
	s.A.Open(false)
	s.A.Send(request(0, get), request(1, get), request(2, get))
	s.A.Send(dt.Status(wire.StreamStatus{ID: 0, Closed: true, Code: wire.CloseReset}))
	s.B.AckAll(dt.Status(wire.StreamStatus{ID: 3, Closed: true, Code: wire.CloseDraining}))
	r, _ := analyze(t, s.Datagrams)
	if m := r.Directions[0].Methods; len(m) != 1 || m[0].Calls != 3 || m[0].Canceled != 1 || m[0].Failed != 1 || m[0].Unfinished != 1 ||
		len(r.Findings) != 1 || !strings.HasSuffix(r.Findings[0].Text, "refused (draining)") {
		t.Error(r)
	}
}

func TestFurtherMethodsCountTogether(t *testing.T) {
	s := newTalk()
	s.A.Open(false)
	for i := range uint64(maxMethods + 5) {
		s.A.Send(request(i, callwire.Open{Method: []byte{'a', byte(i)}}))
		s.B.AckAll(answer(i, callwire.Status{}))
	}
	r, _ := analyze(t, s.Datagrams)
	if m := r.Directions[0].Methods; len(m) != maxMethods+1 || m[0].Name != "(other)" || m[0].Calls != 5 {
		t.Error(r)
	}
}
