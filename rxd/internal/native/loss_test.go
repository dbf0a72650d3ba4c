package native

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/udpx"
)

const (
	largeMessage = eagerLimit + 1
	largeRead    = wire.MaxSmall + 1
)

func message(size uint64) wire.Op { return wire.Op{Kind: wire.Message, Len: size} }

// senders make the channel end its next poll with a packet that has only the named record or body.
var senders = map[string]func(*script){
	"message":  func(s *script) { s.submit(message(8)) },
	"announce": func(s *script) { s.submit(message(largeMessage)) },
	"write":    func(s *script) { s.submit(wire.Op{Kind: wire.Write, Len: 8}) },
	"read":     func(s *script) { s.submit(wire.Op{Kind: wire.Read, Len: 8}) },
	"atomic":   func(s *script) { s.submit(wire.Op{Kind: wire.Atomic, Len: 8}) },
	"fetch":    func(s *script) { s.submit(wire.Op{Kind: wire.Fetch, Len: 8}) },
	"compare":  func(s *script) { s.submit(wire.Op{Kind: wire.Compare, Len: 8}) },
	"reply":    func(s *script) { s.record(wire.Fetch, 0, 8, 8) },
	"credit":   func(s *script) { s.record(wire.Blocked, 0, 0, 0) },
	"blocked": func(s *script) {
		s.conn.sendCredit.limit = 0
		s.submit(message(8))
	},
	"abort": func(s *script) {
		op := s.submit(message(largeMessage))
		s.take()
		s.conn.Cancel(op)
	},
	"grant": func(s *script) {
		s.record(wire.Announce, 0, largeMessage, 0)
		s.conn.RequestBody(0, largeMessage)
	},
	"message-body": func(s *script) {
		s.submit(message(largeMessage))
		s.take()
		s.record(wire.Grant, 0, largeMessage, 0)
	},
	"read-body": func(s *script) { s.record(wire.Read, 0, largeRead, 0) },
}

func TestEachRecordIsResent(t *testing.T) {
	ways := map[string]struct {
		trip time.Duration
		lose func(s *script, lost uint64, resent string)
	}{
		"gap": {shortTrip, func(s *script, lost uint64, resent string) {
			s.conn.paths.first.ping = true
			s.conn.Activate()
			s.want("another packet follows", "ping")
			s.ack(lost)
			s.wantNext("only the hole is resent", resent)
		}},
		"ping": {shortTrip, func(s *script, lost uint64, resent string) {
			s.ack(lost)
			s.wantNext("a clean short path is probed without data", "ping")
			s.ack(lost)
			s.want("the probe's ack shows the loss", resent)
		}},
		"probe": {longTrip, func(s *script, lost uint64, resent string) {
			s.ack(lost)
			s.wantNext("a long path is probed with the data", resent)
		}},
	}
	for name, send := range senders {
		for wayName, way := range ways {
			t.Run(name+"/"+wayName, func(t *testing.T) {
				s := openScript(t, way.trip)
				send(s)
				if lines := s.take(); len(lines) == 0 || lines[len(lines)-1] != name {
					t.Fatalf("got %q, want it to end with %q", lines, name)
				}
				lost := s.header.Number
				way.lose(s, lost, "resent "+name)
				s.ack(lost)
				switch name {
				case "message":
					s.want("the copy completes it", "-> message: ok")
				case "read-body":
					s.want("the copy completes it", "-> served true", "reply")
				default:
					s.want("nothing is sent a third time")
				}
			})
		}
	}
}

func TestLongWriteResendsOnlyItsHole(t *testing.T) {
	s := openScript(t, shortTrip)
	op := s.submit(wire.Op{Kind: wire.Write, Len: minWriteRecord + 1})
	for lines := s.take(); !slices.Contains(lines, "more"); lines = s.take() {
		if len(lines) == 0 {
			t.Fatal("it stopped before the second record")
		}
		s.ack()
	}
	lost := s.header.Number
	s.ack(lost)
	s.wantNext("the tail is probed for", "ping")
	s.ack(lost)
	s.want("its ack shows the loss", "resent more")
	s.record(wire.Reply, op.Pos, 0, 0)
	s.want("the reply ends the write", "-> write: ok", "ack")
}

// sendSingly sends messages in a packet each, and returns the first one's number.
func (s *script) sendSingly(n int) uint64 {
	s.t.Helper()
	first := s.received[0]
	for range n {
		s.submit(message(8))
		s.want("it has a message", "message")
	}
	return first
}

func (s *script) wantWindow(why string, bytes int, mode string) {
	s.t.Helper()
	if p := s.conn.Stats().Paths[0]; p.Window != bytes || p.Mode != mode {
		s.t.Fatalf("%s: the window is %d in mode %q, want %d in %q", why, p.Window, p.Mode, bytes, mode)
	}
}

const firstWindow, cutWindow = 32 << 10, 32 << 10 * 7 / 10

func TestLossCutsTheWindowUntilThePacketTurnsUp(t *testing.T) {
	s := openScript(t, longTrip)
	s.wantWindow("it is new", firstWindow, "slow-start")
	s.ack(s.sendSingly(5))
	s.want("four packets have overtaken the first", "resent message")
	s.wantWindow("that is congestion", cutWindow, "recovering")
	s.ack(s.header.Number)
	s.wantWindow("it was only late", firstWindow, "recovering")
}

func TestECNMarkCutsTheWindowOnce(t *testing.T) {
	s := openScript(t, shortTrip)
	s.sendSingly(1)
	for range 2 {
		s.marks++
		s.ack()
		s.wantWindow("a packet was marked", cutWindow, "recovering")
	}
	s.want("nothing is resent", "-> message: ok")
}

func TestLongPathSpreadsItsWindow(t *testing.T) {
	s := openScript(t, longTrip)
	s.submit(wire.Op{Kind: wire.Write, Len: 1 << 20})
	if got := len(s.take()); got > firstWindow/wire.BaseMTU/2 {
		t.Fatalf("%d packets left at once, want under half of the window", got)
	}
	s.wantNext("the pacer lets a short train go", "requests", "requests", "requests")
}

func TestMTUIsProbedAndGivenUp(t *testing.T) {
	s := openScript(t, shortTrip)
	s.ch.info.MaxDatagram = 1472
	s.submit(wire.Op{Kind: wire.Write, Len: 1 << 20})
	mtu := func() int { return s.conn.Stats().Paths[0].MaxPayload }
	for range 2 {
		s.take()
		s.ack()
	}
	if mtu() != 1472 {
		t.Fatalf("after a probe was acked the size is %d, want 1472", mtu())
	}
	s.ch.Failed(udpx.Failure{Token: s.session, Err: syscall.EMSGSIZE})
	if mtu() != wire.BaseMTU {
		t.Fatalf("after the link refused it the size is %d, want %d", mtu(), wire.BaseMTU)
	}
}

func TestFullLinkHoldsEverythingBack(t *testing.T) {
	s := openScript(t, shortTrip)
	s.linkFull = true
	s.submit(message(8))
	s.want("there is no room")
	s.linkFull = false
	s.want("now there is", "message")
}
