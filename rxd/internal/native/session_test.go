package native

import (
	"bytes"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

func TestOpeningSurvivesEachSetback(t *testing.T) {
	s := newScript(t, Options{})
	s.dial()
	s.submit(message(8))
	s.want("it dials", "hello")
	s.wantNext("the Hello was lost", "hello")
	retry := wire.Header{Type: wire.TypeRetry, Session: s.header.Number}
	s.packet(retry, bytes.Repeat([]byte{1}, wire.CookieLen))
	s.want("it has a cookie", "hello")
	s.packet(retry, bytes.Repeat([]byte{2}, wire.CookieLen))
	s.want("a second one is not answered at once")
	s.welcome(peerParams())
	s.want("the message still waits", "ping")
	s.reset()
	s.want("the peer has lost its half", "hello")
	s.welcome(peerParams())
	s.want("it confirms again", "ping")
	s.ack()
	s.want("it is open", "-> opened", "message")
}

func TestRefusalEndsAnOpening(t *testing.T) {
	s := newScript(t, Options{})
	s.dial()
	s.want("it dials", "hello")
	s.packet(wire.Header{Type: wire.TypeRefuse, Session: s.header.Number, Number: uint64(wire.RefusedFull)}, nil)
	s.want("it gives up", "-> closed: "+refusedBecause(wire.RefusedFull))
}

func TestSealedHandshakeTriesEachSecret(t *testing.T) {
	old, current := bytes.Repeat([]byte{1}, wire.KeyLen), bytes.Repeat([]byte{2}, wire.KeyLen)
	a := newScript(t, Options{Secrets: [][]byte{old, current}, Context: 1})
	b := newScript(t, Options{Secrets: [][]byte{current}})
	pass := func(from, to *script) {
		to.now = max(to.now, from.now)
		for _, data := range from.sent {
			to.ch.Receive(to.now, &udpx.Packet{Route: udpx.Route{Peer: peerAddr}, Data: data})
		}
		from.sent = nil
	}
	exchange := func(why string, want ...string) {
		t.Helper()
		pass(a, b)
		b.want(why, want...)
		pass(b, a)
	}
	a.dial()
	a.submit(message(8))
	a.want("it dials", "hello")
	exchange("the address is unproved", "retry")
	a.want("it has a cookie", "hello")
	exchange("the secret is wrong", "refuse")
	a.wantNext("it tries the next", "hello")
	exchange("the application hears nothing yet", "welcome")
	a.want("it confirms", "data")
	exchange("the session is open", "-> accepted", "data")
	a.want("the message goes", "-> opened", "data")
	exchange("it arrives", "-> whole 8", "data")
	a.want("it is acked", "-> message: ok")
}

func TestResetIsOnlyAReasonToAsk(t *testing.T) {
	s := openScript(t, shortTrip)
	params := peerParams()
	params.Query = peerID
	s.reset()
	s.want("it asks", "hello")
	s.welcome(params)
	s.want("the peer still has the session")
	s.reset()
	s.want("it asks again", "hello")
	s.welcome(peerParams())
	s.want("the peer has not", "-> closed: it no longer has this session")
	s.frames(wire.AppendPing(nil))
	s.want("nor have we", "reset")
}

func TestIdleSessionIsTrimmedRecheckedAndLapses(t *testing.T) {
	s := openScript(t, shortTrip)
	s.wantNext("it frees its buffers", "-> idle")
	s.now = s.now.Add(40 * time.Second)
	s.submit(message(8))
	s.want("the peer may have forgotten it", "ping")
	s.ack()
	s.want("it has not", "message")
	s.ack()
	s.want("the message arrived", "-> message: ok")
	s.wantNext("it is idle again", "-> idle")
	s.wantNext("it sends nothing to stay", "-> closed: the session lapsed while idle")
}

func TestWatchedPeerIsPingedUntilItTimesOut(t *testing.T) {
	s := openScript(t, shortTrip)
	s.conn.Watch(true)
	s.wantNext("it checks on the peer", "ping")
	asked := s.now
	s.runTimers()
	for slices.Equal(s.log, []string{"ping"}) {
		s.log = nil
		s.runTimers()
	}
	s.want("it gives up", "-> closed: no answer in 10s")
	if got := s.now.Sub(asked); got != peerTimeout {
		t.Errorf("that took %v, want %v", got, peerTimeout)
	}
}

func TestNewAddressGetsDataOnlyOnceProved(t *testing.T) {
	s := openScript(t, shortTrip)
	s.from = netip.MustParseAddrPort("192.0.2.9:9")
	s.frames(wire.AppendPing(nil))
	s.want("one small packet has not earned a challenge", "ack")
	s.frames(wire.AppendPing(nil))
	s.want("two have", "ack", "challenge to 192.0.2.9:9")
	s.sendSingly(1)
	s.frames(wire.AppendResponse(nil, s.proof))
	s.submit(message(8))
	s.want("it has moved", "message to 192.0.2.9:9")
	s.frames(wire.AppendChallenge(nil, 5))
	s.want("it answers a challenge too", "response to 192.0.2.9:9")
}

// there ends the line of a packet on the second rail.
const there = " to 198.51.100.1:7000"

// openTwoRails returns a script whose peer has just answered on the second of two rails.
func openTwoRails(t *testing.T) *script {
	s := newScript(t, Options{}, netip.MustParseAddrPort("192.0.2.2:1"), netip.MustParseAddrPort("198.51.100.2:1"))
	params := peerParams()
	params.Rails = []netip.AddrPort{peerAddr, netip.MustParseAddrPort("198.51.100.1:7000")}
	s.open(params)
	s.want("it tries the second rail", "challenge"+there)
	s.path, s.from = 1, params.Rails[1]
	s.frames(wire.AppendResponse(nil, s.proof))
	s.want("it measures it", "ping"+there)
	s.ack()
	return s
}

func TestRailThatTakesWholePollsDoesNotSilenceTheOther(t *testing.T) {
	s := openTwoRails(t)
	rails := []netip.AddrPort{peerAddr, s.from}
	s.submit(wire.Op{Kind: wire.Write, Len: 16 << 20})
	s.trip /= 2   // The first rail becomes the best.
	for range 5 { // The windows grow past a poll's budget.
		s.take()
		for rail, from := range rails {
			s.path, s.from = uint8(rail), from
			s.ack()
		}
	}
	s.frames(wire.AppendPing(nil))
	if lines := s.take(); s.ch.budget > 0 || !slices.Contains(lines, "ack"+there) {
		t.Errorf("a poll left %d bytes of its budget, and ended with %q", s.ch.budget, lines[len(lines)-1])
	}
}

func TestSilentRailGivesItsDataToTheOther(t *testing.T) {
	s := openTwoRails(t)
	s.sendSingly(1)
	s.wantNext("it asks whether the path or the peer is silent", "ping"+there, "ping")
	s.ack()
	s.wantNext("it was the path", "resent message"+there, "challenge")
	s.ack()
	s.want("the other has carried it", "-> message: ok")
}

func TestGoodbyeSaysWhatWasTaken(t *testing.T) {
	s := openScript(t, shortTrip)
	taken, left := s.submit(message(8)), s.submit(message(8))
	s.want("both go", "message message")
	s.frames(wire.AppendGoodbye(nil, taken.End))
	s.want("one arrived", "reset", "-> message: ok", "-> message: it has closed its endpoint, or disconnected this one", "-> closed: it has closed its endpoint, or disconnected this one")
	if left.Started {
		t.Error("the message that was not taken is not safe to retry")
	}
}

func TestShutdownTakesNoNewWorkAndRepeatsItsGoodbye(t *testing.T) {
	s := openScript(t, shortTrip)
	s.record(wire.Announce, 0, largeMessage, 0)
	s.want("a message waits", "-> announced 501", "ack")
	s.ch.Shutdown()
	s.want("that does not hold it up", "goodbye")
	s.record(wire.Abort, 0, 0, 0)
	for range maxGoodbyes - 1 {
		s.wantNext("the peer has not answered", "goodbye")
	}
	s.wantNext("it gives up", "-> arrived false", "-> closed: by us")
}

func TestClosingCrossedWithEachCancel(t *testing.T) {
	stages := map[string]struct {
		op      wire.Op
		advance func(*script)
		aborts  bool // the peer must be told of the cancel
	}{
		"sent":       {message(8), nil, false},
		"announced":  {message(largeMessage), nil, true},
		"granted":    {message(largeMessage), func(s *script) { s.record(wire.Grant, 0, largeMessage, 0) }, true},
		"queued":     {message(8), nil, false},
		"write":      {wire.Op{Kind: wire.Write, Len: 8}, nil, false},
		"long write": {wire.Op{Kind: wire.Write, Len: 2 * maxWriteRecord}, nil, true},
		"read":       {wire.Op{Kind: wire.Read, Len: 8}, nil, false},
		"large read": {wire.Op{Kind: wire.Read, Len: largeRead}, nil, true},
		"atomic":     {wire.Op{Kind: wire.Fetch, Len: 8}, nil, false},
	}
	// drain acks all that is sent until the Goodbye, and checks whether an Abort came first.
	drain := func(s *script, aborts bool) {
		lines := s.take()
		for i := 0; i < 20 && !slices.Contains(lines, "goodbye"); i++ {
			s.ack()
			lines = append(lines, s.take()...)
		}
		if lines[len(lines)-1] != "goodbye" || slices.Contains(lines, "abort") != aborts {
			s.t.Fatalf("got %q, want a Goodbye last, and an Abort: %v", lines, aborts)
		}
		s.reset()
		s.want("the peer has ended its side", "-> closed: by us")
	}
	endings := map[string]func(s *script, cancel func(), aborts bool){
		"cancel, Shutdown": func(s *script, cancel func(), aborts bool) {
			cancel()
			s.ch.Shutdown()
			drain(s, aborts)
		},
		"Shutdown, cancel": func(s *script, cancel func(), aborts bool) {
			s.ch.Shutdown()
			s.want("it waits for the operation")
			cancel()
			drain(s, aborts)
		},
		"cancel, Close": func(s *script, cancel func(), _ bool) {
			cancel()
			s.ch.Close(s.now, net.ErrClosed)
			s.want("the operation does not end twice", "goodbye", "-> closed: by us")
		},
		"cancel, Goodbye": func(s *script, cancel func(), _ bool) {
			cancel()
			s.frames(wire.AppendGoodbye(nil, 0))
			s.want("the operation does not end twice", "reset", "-> closed: it has closed its endpoint, or disconnected this one")
		},
	}
	for name, stage := range stages {
		for endingName, ending := range endings {
			t.Run(name+"/"+endingName, func(t *testing.T) {
				s := openScript(t, shortTrip)
				if name == "queued" {
					s.conn.sendCredit.limit = 0
				}
				op := s.submit(stage.op)
				s.take()
				if stage.advance != nil {
					stage.advance(s)
					s.take()
				}
				ending(s, func() {
					s.conn.Cancel(op)
					if want := "-> " + op.Kind.String() + ": " + channel.ErrCanceled.Error(); !slices.Equal(s.log, []string{want}) {
						t.Fatalf("Cancel gave %q, want %q", s.log, want)
					}
					s.log = nil
				}, stage.aborts)
			})
		}
	}
}
