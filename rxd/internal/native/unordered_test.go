package native

import (
	"slices"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

const largeWrite = wire.MaxEager + 1

func unordered(kind wire.Kind, size uint64) wire.Op {
	return wire.Op{Kind: kind, Flags: wire.Unordered, Len: size}
}

// openUnordered returns a script whose peer gives this much credit.
func openUnordered(t *testing.T, credit uint64) *script {
	s, params := newScript(t, Options{}), peerParams()
	params.Credit = credit
	s.open(params)
	return s
}

func (s *script) sendUnordered(kind wire.Kind, size, payload uint64) {
	b, offset := s.write(wire.Record{Op: unordered(kind, size), Payload: payload})
	s.frames(chunk(wire.Requests, 0, offset, b))
}

// sentFrames returns the frames of the Data packets that the channel has sent, from the given packet on.
func (s *script) sentFrames(from int) (all []wire.Frames) {
	for _, b := range s.sent[from:] {
		var f wire.Frames
		if err := f.Parse(b[wire.HeaderLen:]); err != nil {
			s.t.Fatal(err)
		}
		all = append(all, f)
	}
	return all
}

// bytesUntil acks all that is sent until a line has the word, and returns how
// many bytes of packets came before that line.
func (s *script) bytesUntil(word string) (n int) {
	s.t.Helper()
	for range 1000 {
		for _, line := range s.take() {
			if slices.Contains(strings.Fields(line), word) {
				return n
			}
			n += wire.BaseMTU
		}
		s.ack()
	}
	s.t.Fatalf("it never sent a %s", word)
	return 0
}

func TestUnorderedPassesALargeRead(t *testing.T) {
	s := openUnordered(t, baseCredit)
	s.submit(wire.Op{Kind: wire.Read, Len: largeRead})
	s.submit(wire.Op{Kind: wire.Write, Len: 8})
	s.want("the ordered write waits", "read")
	s.submit(unordered(wire.Message, 8))
	s.submit(unordered(wire.Fetch, 8))
	s.want("these do not", "fetch message")
}

func TestUnorderedReadHoldsUpNothing(t *testing.T) {
	s := openUnordered(t, baseCredit)
	s.submit(unordered(wire.Read, largeRead))
	s.submit(message(8))
	s.want("the message follows at once", "read message")
}

func TestOperationsQueuedBeforeTheHandshakeMayPass(t *testing.T) {
	s, params := newScript(t, Options{}), peerParams()
	s.dial()
	s.submit(wire.Op{Kind: wire.Read, Len: largeRead})
	s.submit(message(8))
	s.submit(unordered(wire.Write, 8))
	s.want("it dials", "hello")
	s.welcome(params)
	s.want("it confirms", "ping")
	s.ack()
	s.want("only the ordered message waits", "-> opened", "write read")
}

func TestUnorderedPassesMessagesOutOfCredit(t *testing.T) {
	s := openUnordered(t, channel.Overhead)
	b, offset := s.write(wire.Record{Op: wire.Op{Kind: wire.Credit, Flags: wire.Tight}})
	s.frames(chunk(wire.Control, 0, offset, b))
	s.submit(message(8))
	s.submit(message(8))
	s.want("the first takes the last of the credit", "blocked announce")
	s.submit(unordered(wire.Message, 8))
	s.want("an unordered message overdraws it", "announce")
	for range overdraft / channel.Overhead {
		s.submit(unordered(wire.Message, 8))
	}
	if got, want := strings.Count(strings.Join(s.take(), " "), "announce"), overdraft/channel.Overhead-1; got != want {
		t.Fatalf("%d more were announced, want %d", got, want)
	}
	s.submit(unordered(wire.Write, 8))
	s.want("a write passes even the unordered message that waits", "write")
}

func TestOverdraftIsBounded(t *testing.T) {
	s := openUnordered(t, baseCredit)
	for range (baseCredit + overdraft) / channel.Overhead {
		s.sendUnordered(wire.Announce, 8, 0)
	}
	if s.conn.state != open {
		t.Fatalf("the session ended within the overdraft: %q", s.log[len(s.log)-1])
	}
	s.log = nil
	s.sendUnordered(wire.Announce, 8, 0)
	if want := "-> closed: it broke the protocol with " + errBeyondCredit.Error(); !slices.Contains(s.log, want) {
		t.Errorf("it did not end with %q", want)
	}
}

func TestUnorderedPassesAWriteInProgress(t *testing.T) {
	for _, kind := range []wire.Kind{wire.Message, wire.Write, wire.Read, wire.Atomic} {
		s := openUnordered(t, baseCredit)
		s.submit(wire.Op{Kind: wire.Write, Len: 1 << 20})
		s.take()
		s.submit(unordered(kind, 8))
		if n := s.bytesUntil(kind.String()); n > minWriteRecord {
			t.Errorf("a %v waited for %d bytes", kind, n)
		}
	}
}

func TestSmallUnorderedGoesBeforeLargerOnes(t *testing.T) {
	s := openUnordered(t, baseCredit)
	for range 20 {
		s.submit(unordered(wire.Write, 20_000))
	}
	s.take()
	s.submit(unordered(wire.Atomic, 8))
	if n := s.bytesUntil("atomic"); n > 20_000 {
		t.Errorf("it waited for %d bytes", n)
	}
}

func TestUnorderedStreamStarvesNoOrderedOperation(t *testing.T) {
	s := openUnordered(t, baseCredit)
	for range 500 {
		s.submit(unordered(wire.Write, 1000))
	}
	s.take()
	s.submit(wire.Op{Kind: wire.Atomic, Len: 8})
	if n := s.bytesUntil("atomic"); n > 2*wire.BaseMTU {
		t.Errorf("it waited for %d bytes", n)
	}
}

func TestUnorderedRecordsMayInterruptAWrite(t *testing.T) {
	s := openUnordered(t, baseCredit)
	s.record(wire.Write, 0, 16, 8)
	s.sendUnordered(wire.Message, 4, 4)
	s.sendUnordered(wire.Write, 10_000, 10_000)
	s.record(wire.More, 0, 0, 8)
	s.want("each is served", "-> written 16", "-> whole 4", "-> written 10000", "-> arrived true", "-> arrived true", "reply reply")
	s.sendUnordered(wire.Write, 16, 8)
	s.want("an unordered write comes whole or as a body", "-> closed: it broke the protocol with "+errPartialWrite.Error())
}

func TestLargeUnorderedWriteIsReceived(t *testing.T) {
	s := openUnordered(t, baseCredit)
	s.sendUnordered(wire.Write, 600, 0)
	s.want("its bytes are asked for", "-> written 600", "grant")
	s.frames(chunk(wire.MessageBody, 0, 0, make([]byte, 600)))
	s.want("it is whole", "-> arrived true", "reply")

	id := s.laneEnd[wire.Requests]
	s.sendUnordered(wire.Write, 600, 0)
	s.record(wire.Abort, id, 0, 0)
	s.want("another is given up", "-> written 600", "-> arrived false", "grant reply")
}

func TestCancellingAnUnorderedWriteStopsItsBytes(t *testing.T) {
	s := openUnordered(t, baseCredit)
	op := s.submit(unordered(wire.Write, largeWrite))
	s.want("it is announced", "write")
	s.record(wire.Grant, 0, largeWrite, 0)
	s.bytesUntil("message-body")
	s.conn.Cancel(op)
	s.ack()
	s.want("the rest is never sent", "-> write: operation canceled", "abort")

	op = s.submit(unordered(wire.Write, largeWrite))
	s.take()
	id := op.Pos
	s.conn.Cancel(op)
	s.record(wire.Grant, id, largeWrite, 0)
	s.want("a grant that crosses the abort starts nothing", "-> write: operation canceled", "abort")
}

func TestBodiesShareThePathWithALongWrite(t *testing.T) {
	s := openUnordered(t, baseCredit)
	s.submit(wire.Op{Kind: wire.Write, Len: 4 << 20})
	s.take()
	s.sendUnordered(wire.Read, 1<<20, 0)
	from := len(s.sent)
	for len(s.sent) < from+1000 {
		s.ack()
		s.take()
	}
	var lane, body int
	for _, f := range s.sentFrames(from) {
		lane, body = lane+f.Requests.Len, body+f.Body.Len
	}
	if lane > 2*body || body > 2*lane {
		t.Errorf("the write got %d bytes, and the read %d", lane, body)
	}
}

func TestBodyScheduleServesSmallOnesFirstAndSharesTheRest(t *testing.T) {
	const train = 32 << 10
	var s bodySchedule
	add := func(size unit.Offset, unordered bool) *outBody {
		b := &outBody{bodyKey: bodyKey{stream: wire.ReadBody}, end: size, unordered: unordered}
		s.add(b)
		return b
	}
	send := func(trains int) {
		for range trains {
			b := s.next(false)
			n := min(train, b.end-b.Next)
			b.MarkSent(b.Next, b.Next+n)
			s.advance(b, unit.Bytes(n))
		}
	}
	ordered, first, second := add(1<<30, false), add(1<<30, true), add(1<<30, true)
	send(4 * bodyTurn / train)
	if ordered.Next != 2*bodyTurn || first.Next != bodyTurn || second.Next != bodyTurn {
		t.Errorf("they have sent %d, %d and %d bytes", ordered.Next, first.Next, second.Next)
	}
	small := add(train, true)
	send(1)
	if small.Next != small.end {
		t.Error("a small body did not go first")
	}
}
