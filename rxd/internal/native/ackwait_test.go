package native

import (
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
)

// slowWake is far longer than recovery.AckDelay, and than a probe timeout.
const slowWake = time.Millisecond

// request has the peer send a message that also acks all that it has received.
func (s *script) request() {
	ack := wire.Ack{Window: 1 << 20, Ranges: []wire.Range{{Hi: s.received[s.path]}}}
	b, offset := s.write(wire.Record{Op: message(8), Payload: 8})
	frames := append(ack.Append(nil, wire.BaseMTU), chunk(wire.Requests, 0, offset, b)...)
	s.receives++
	s.frames(frames)
}

// openConversation returns a script whose channel has answered enough requests
// to expect more, and has just answered the last.
func openConversation(t *testing.T) *script {
	s := openScript(t, shortTrip)
	s.ackWait = ackLater
	s.request()
	s.submit(message(8))
	s.take()
	s.ack()
	s.now = s.now.Add(focusMemory)
	for range 5 {
		s.now = s.now.Add(shortTrip)
		s.request()
		s.submit(message(8))
		s.take()
	}
	return s
}

func (s *script) wantAckWait(why string, want wire.AckWait) {
	s.t.Helper()
	if got := s.header.AckWait; got != want {
		s.t.Fatalf("%s: the ack may wait %v, want %v", why, got.Duration(), want.Duration())
	}
}

func TestCallIsTwoPacketsHoweverSlowlyEitherSideWakes(t *testing.T) {
	s := openConversation(t)
	for range 3 {
		s.now = s.now.Add(slowWake)
		s.want("the peer may be holding its ack, so there is no probe")
		s.request()
		s.want("the request is not acked alone", "-> message: ok", "-> run of 1")
		s.now = s.now.Add(slowWake)
		s.want("nor while the handler wakes")
		s.submit(message(8))
		s.want("the reply carries the ack", "message")
		s.wantAckWait("and lets the next request carry its own", ackLater)
	}
}

func TestHeldAckGoesAloneInTheEnd(t *testing.T) {
	s := openConversation(t)
	s.request()
	s.take()
	heldAt := s.now
	s.wantNext("no reply comes", "ack")
	if held := s.now.Sub(heldAt); held != recovery.TurnTime {
		t.Errorf("the ack waited %v, want %v", held, recovery.TurnTime)
	}
}

func TestOneWayMessageAsksForItsAck(t *testing.T) {
	s := openScript(t, shortTrip)
	for range 2 * steadyAnswers {
		s.submit(message(8))
		s.take()
		s.wantAckWait("nothing answers", wire.AckNow)
		s.ack()
	}
}

func TestSenderThatHadToAskStopsWaiting(t *testing.T) {
	s := openConversation(t)
	s.record(wire.Message, 0, 8, 8)
	s.take()
	s.wantNext("each side holds the other's ack", "ping")
	s.wantAckWait("a probe", wire.AckNow)
	s.ack()
	s.submit(message(8))
	s.take()
	s.wantAckWait("the wait was in vain", ackSoon)
}

func TestNothingWaitsForTheAckOfAReply(t *testing.T) {
	s := openScript(t, shortTrip)
	s.record(wire.Write, 0, 8, 8)
	s.want("a write is answered", "-> written 8", "-> arrived true", "reply")
	s.wantAckWait("the peer's next operation can carry the ack", ackLater)
	if wait := s.ch.Deadline().Sub(s.now); wait < recovery.TurnTime {
		t.Errorf("it probes after %v, while the peer may still hold the ack", wait)
	}
}

func TestTransferAsksForAnAckEachQuarterWindowAndWhenItStops(t *testing.T) {
	s := openScript(t, shortTrip)
	s.submit(wire.Op{Kind: wire.Write, Len: 1 << 20})
	s.sent = nil
	s.take()
	quarter, unasked := int(s.conn.paths.window()/4), 0
	for i, packet := range s.sent {
		var h wire.Header
		if err := h.Parse(packet); err != nil {
			t.Fatal(err)
		}
		unasked += len(packet)
		if want := unasked >= quarter || i == len(s.sent)-1; (h.AckWait == wire.AckNow) != want {
			t.Fatalf("packet %d, after %d bytes, lets its ack wait %v", i, unasked, h.AckWait.Duration())
		} else if want {
			unasked = 0
		}
	}
	if len(s.sent) < 20 {
		t.Errorf("it sent %d packets, which is less than a window", len(s.sent))
	}
}

func TestSenderIsPatientOnlyWithNothingElseToDo(t *testing.T) {
	for name, c := range map[string]struct {
		event   func(*script)
		patient bool
	}{
		"in a conversation":      {func(*script) {}, true},
		"beside another peer":    {func(s *script) { s.ch.focus.onData(s.now, &conn{state: closed}) }, false},
		"holding an ack as well": {func(s *script) { s.record(wire.Message, 0, 8, 8) }, false},
		"after a loss": {func(s *script) {
			lost := s.header.Number
			s.submit(message(8))
			s.take()
			s.ack(lost)
			s.take()
			s.now = s.now.Add(s.trip)
		}, false},
	} {
		s := openConversation(t)
		c.event(s)
		s.take()
		if wait := s.ch.Deadline().Sub(s.now); (wait > recovery.TurnTime) != c.patient || wait > 2*recovery.TurnTime {
			t.Errorf("%s: it probes after %v; want patience: %v", name, wait, c.patient)
		}
	}
}

func TestPacketsBehindAnMTUProbeAreStamped(t *testing.T) {
	s := openScript(t, shortTrip)
	s.ch.info.MaxDatagram = wire.MaxMTU
	p := s.conn.paths.best()
	p.sendMTUProbe()
	if p.mtu.probing == 0 {
		t.Fatal("no probe was sent")
	}
	if !slices.Contains(s.ch.unstamped, p) {
		t.Error("the path will not be stamped, so its flushes would count as a queue from now on")
	}
}
