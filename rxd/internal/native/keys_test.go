package native

import (
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/handshake"
	"github.com/udpfab/udpfab/udpx"
)

func TestKeyUpdate(t *testing.T) {
	const lifetime = 4
	sender := keys{send: wire.NewKey([wire.KeyLen]byte{1}), lifetime: lifetime}
	receiver := keys{current: wire.NewKey([wire.KeyLen]byte{1})}
	type packet struct {
		wire.Header
		data []byte
	}
	var number uint64
	seal := func(count int) (last packet) {
		for range count {
			number++
			last = packet{wire.Header{Number: number}, make([]byte, wire.HeaderLen+1+wire.TagLen)}
			sender.chooseKey(&last.Header)
			last.Put(last.data)
			sender.encrypt(&last.Header, last.data)
		}
		return last
	}
	opens := func(p packet) bool {
		_, ok := receiver.open(nil, &p.Header, p.data)
		return ok
	}

	first := seal(3 * lifetime)
	if first.KeyPhase || !sender.needsAck() || !opens(first) {
		t.Fatal("the key changed before the peer had acked it, or no ack is asked for")
	}
	sender.onAck(0)
	second := seal(1)
	forged := packet{second.Header, make([]byte, len(second.data))}
	if opens(forged) || receiver.recvPhase {
		t.Fatal("a forged packet moved the receiver on")
	}
	if !second.KeyPhase || !opens(second) || !opens(first) {
		t.Fatal("the key did not change, or a late packet under the old one is lost")
	}
	sender.onAck(0)
	if !seal(2 * lifetime).KeyPhase {
		t.Fatal("a late ack for the old key confirmed the new one")
	}
	sender.onAck(1)
	if third := seal(1); third.KeyPhase || !opens(third) || !opens(second) || opens(first) {
		t.Fatal("after two updates the receiver does not hold exactly the last two keys")
	}
	sender.onAck(0)
	if seal(2 * lifetime).KeyPhase {
		t.Fatal("a late ack for the first key confirmed the third")
	}
}

func TestPreviousKeyIsDroppedSoonAfterAChange(t *testing.T) {
	s := openScript(t, time.Millisecond)
	c, first := s.conn, wire.NewKey([wire.KeyLen]byte{1})
	c.keys = &keys{send: first, current: first, lifetime: defaultKeyLifetime}
	arrives := func(key *wire.Key, phase bool, number uint64) drop {
		h := wire.Header{Sealed: true, KeyPhase: phase, Session: c.id, Number: number}
		ack := wire.Ack{Ranges: []wire.Range{{Lo: 0, Hi: 1}}} // It draws no answer.
		packet := h.Append(nil, append(ack.Append(nil, wire.MinMTU), make([]byte, wire.TagLen)...))
		key.Seal(&h, packet)
		return c.receive(&udpx.Packet{Route: c.paths.first.route}, &h, packet)
	}
	if arrives(first.Next(), true, 100) != "" || arrives(first, false, 99) != "" {
		t.Fatal("the new key or a late packet under the old one is refused")
	}
	s.poll(false)
	changedAt := s.now
	for c.keys.previous != nil && s.now.Sub(changedAt) < time.Second {
		s.now = s.ch.Deadline()
		s.poll(true)
	}
	if waited := s.now.Sub(changedAt); waited != minKeyOverlap || c.keys.previous != nil || arrives(first, false, 98) != dropForged {
		t.Errorf("the old key is still held after %v", waited)
	}
}

// A peer chooses its id, and so could take that of a session which some member has with a third.
func TestQueryIsAnsweredOnlyByTheSameKeys(t *testing.T) {
	answer := func(send, recv byte) uint64 {
		agreed := handshake.Keys{Send: [wire.KeyLen]byte{send}, Recv: [wire.KeyLen]byte{recv}}
		return (&conn{keys: new(Channel).newKeys(&agreed, 1, 2)}).queryAnswer(7)
	}
	if ours := answer(1, 2); ours != answer(2, 1) || ours == answer(1, 4) {
		t.Error("the other end of a session cannot answer for it, or another session can")
	}
}
