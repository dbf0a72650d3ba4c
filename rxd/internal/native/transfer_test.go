package native

import (
	"testing"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
)

func TestRecordsAreDeliveredInOrderAndOnce(t *testing.T) {
	s := openScript(t, shortTrip)
	first, offset := s.write(wire.Record{Op: message(1), Payload: 1})
	s.record(wire.Message, 0, 2, 2)
	s.want("the second waits behind the gap", "ack")
	s.frames(chunk(wire.Requests, 0, offset, first))
	s.want("the gap has closed", "-> whole 1", "-> whole 2", "ack")
	s.frames(chunk(wire.Requests, 0, offset, first))
	s.want("a copy is only acked", "ack")
	s.number--
	s.frames(wire.AppendPing(nil))
	s.want("a repeated packet is not even that")
}

func TestRecordsSpanPackets(t *testing.T) {
	for size, want := range map[uint64][]string{
		maxGathered:     {"-> whole 8192", "ack"},
		maxGathered + 1: {"-> eager 8193", "-> arrived true", "ack"},
	} {
		s := openScript(t, shortTrip)
		b, _ := s.write(wire.Record{Op: message(size), Payload: size})
		s.frames(chunk(wire.Requests, 0, 0, b[:100]))
		s.frames(chunk(wire.Requests, 0, 100, b[100:]))
		s.want("both parts have come", want...)
	}
}

func TestAckWaitsForAReplyWithoutAVisit(t *testing.T) {
	s := openScript(t, shortTrip)
	s.take()
	s.receives, s.ackWait = 1, ackSoon
	s.record(wire.Message, 0, 8, 8)
	if wait := s.ch.Deadline().Sub(s.now); wait != recovery.AckDelay {
		t.Fatalf("it next has work in %v, want %v", wait, recovery.AckDelay)
	}
	s.want("the ack goes before parking", "-> run of 1", "ack")
}

func TestExpressMessagesShareAPacket(t *testing.T) {
	s := openScript(t, shortTrip)
	op := message(8)
	if run, pos := s.conn.Append(&op, 3); run.N != 3 || pos != 10 {
		t.Fatalf("it took %d messages, the first ending at %d; want 3 and 10", run.N, pos)
	}
	s.submit(op)
	if run, _ := s.conn.Append(&op, 1); run.N != 0 {
		t.Fatal("an express message overtook a queued one")
	}
	s.want("all go together", "message message message message")
	s.ack()
	s.want("they end in order", "-> express up to 30", "-> message: ok", "-> express up to 40")
}

func TestLargeMessageIsReceived(t *testing.T) {
	s := openScript(t, shortTrip)
	s.record(wire.Announce, 0, 600, 0)
	s.want("no bytes are asked for yet", "-> announced 600", "ack")
	s.conn.RequestBody(0, 600)
	s.want("a receive has matched", "grant")
	s.frames(chunk(wire.MessageBody, 0, 300, make([]byte, 300)))
	s.want("the second half is first", "ack")
	s.frames(chunk(wire.MessageBody, 0, 0, make([]byte, 300)))
	s.conn.Settle(s.ticket, wire.OK)
	s.want("it is whole", "-> arrived true", "reply")
}

func TestNothingPassesALargeRead(t *testing.T) {
	s := openScript(t, shortTrip)
	s.submit(wire.Op{Kind: wire.Read, Len: largeRead})
	s.submit(message(8))
	s.want("the message waits", "read")
	s.frames(chunk(wire.ReadBody, 0, 0, make([]byte, largeRead)))
	s.want("the read is over", "-> read: ok", "message")
}

func TestPeerAborts(t *testing.T) {
	s := openScript(t, shortTrip)
	s.record(wire.Write, 0, 16, 8)
	s.record(wire.Abort, 0, 0, 0)
	s.want("a write is cut short", "-> written 16", "-> arrived false", "reply")
	id := s.laneEnd[wire.Requests]
	s.record(wire.Read, 0, largeRead, 0)
	s.record(wire.Abort, id, 0, 0)
	s.want("a read sends no bytes", "-> served false", "reply")
	s.record(wire.Announce, 0, largeMessage, 0)
	s.record(wire.Abort, s.ticket.ID, 0, 0)
	s.want("a message is withdrawn, and gets no reply", "-> announced 501", "-> arrived false", "ack")
}

func TestSenderWaitsForCredit(t *testing.T) {
	s, params := newScript(t, Options{}), peerParams()
	params.Credit = announceReserve + 8 + channel.Overhead
	s.open(params)
	for range 3 {
		s.submit(message(8))
	}
	s.want("there is credit for one", "blocked message")
	s.ack()
	s.want("it asks only once", "-> message: ok")
	if got := s.conn.Stats().Limit; got != channel.LimitCredit {
		t.Errorf("the limit is %v, want credit", got)
	}
	s.record(wire.Credit, 0, params.Credit+8+channel.Overhead, 0)
	s.want("there is credit for another", "blocked message")
	b, offset := s.write(wire.Record{Op: wire.Op{Kind: wire.Credit, Flags: wire.Tight}})
	s.frames(chunk(wire.Control, 0, offset, b))
	s.want("no more will come, so the last is announced", "announce")
}

func TestReceiverRenewsCreditInBatches(t *testing.T) {
	s := openScript(t, shortTrip)
	s.record(wire.Message, 0, 30_000, 30_000)
	s.record(wire.Message, 0, 30_000, 30_000)
	s.want("both wait for a receive", "-> whole 30000", "-> whole 30000", "ack")
	s.conn.Settle(s.ticket, wire.OK)
	s.want("one is not worth a record")
	s.conn.Settle(s.ticket, wire.OK)
	s.want("two are over a quarter of the window", "credit")
}

func TestViolationsEndTheSession(t *testing.T) {
	for want, violate := range map[error]func(*script){
		errMalformedRecord: func(s *script) { s.frames(chunk(wire.Requests, 0, 0, []byte{0x0f, 0, 0})) },
		errWrongLane:       func(s *script) { s.frames(chunk(wire.Requests, 0, 0, []byte{byte(wire.Blocked)})) },
		errBeyondWrite:     func(s *script) { s.record(wire.More, 0, 0, 8) },
		errInsideWrite: func(s *script) {
			s.record(wire.Write, 0, 16, 8)
			s.record(wire.Read, 0, 8, 0)
		},
		errBeyondCredit: func(s *script) {
			for range baseCredit/50_000 + 1 {
				s.record(wire.Message, 0, 50_000, 50_000)
			}
		},
		errBadGrant: func(s *script) {
			s.submit(message(largeMessage))
			s.take()
			s.record(wire.Grant, 0, largeMessage+1, 0)
		},
		errBadReply: func(s *script) {
			s.submit(wire.Op{Kind: wire.Read, Len: 8})
			s.take()
			s.record(wire.Reply, 0, 0, 4)
		},
	} {
		s := openScript(t, shortTrip)
		violate(s)
		if lines := s.take(); len(lines) == 0 || lines[len(lines)-1] != "-> closed: it broke the protocol with "+want.Error() {
			t.Errorf("got %q, want it closed for %q", lines, want)
		}
	}
}
