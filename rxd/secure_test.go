package rxd_test

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd"
)

func newSealedNet(t *testing.T) *simNet {
	n := newSimNet(t)
	n.secret = simSecret(0)
	return n
}

// A simSample is one of each kind of traffic from a to b, all made of simBytes.
type simSample struct {
	a, b *simNode
	mem  []byte
	key  uint64
}

const sampleTag = 0x1122334455667788

func newSimSample(a, b *simNode) *simSample {
	s := &simSample{a: a, b: b, mem: make([]byte, 8192)}
	region, err := b.Register(s.mem, rxd.RemoteRead|rxd.RemoteWrite)
	if err != nil {
		a.net.t.Fatal(err)
	}
	s.key = region.Key()
	return s
}

// run checks every result, and leaves 1 in the first word of the region.
func (s *simSample) run(large int) {
	a, b, t := s.a, s.b, s.a.net.t
	t.Helper()
	to, data, back := a.handle(b), simBytes()[:large], make([]byte, large)
	a.post(
		rxd.Op{Kind: rxd.OpFetch, Peer: to, Key: s.key, Datatype: rxd.Uint64, AtomicOp: rxd.AtomicSum, Operand: 1},
		rxd.Op{Kind: rxd.OpWrite, Peer: to, Key: s.key, Offset: 8, Buf: data},
		rxd.Op{Kind: rxd.OpRead, Peer: to, Key: s.key, Offset: 8, Buf: back},
		rxd.Op{Kind: rxd.OpSend, Peer: to, Flags: rxd.Tagged, Tag: sampleTag, Buf: data},
	)
	a.succeeds(4)
	b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Alloc, Tag: sampleTag})
	if got := b.succeeds(1); !bytes.Equal(got.Buf, data) || !bytes.Equal(back, data) || s.mem[0] != 1 {
		t.Fatalf("the message or the read is wrong, or the addition was applied %d times", s.mem[0])
	}
}

func TestSecretKeepsPayloadOffTheWire(t *testing.T) {
	plainAndSealed(t, func(t *testing.T, n *simNet) {
		n.Faults.Loss = 0.05
		seen := n.record()
		s := newSimSample(n.pair())
		s.run(8000)
		s.a.delivers(s.b, 200_000)

		private := map[uint64]bool{sampleTag: true, s.key: true}
		word := binary.LittleEndian.Uint64
		for i := range 200_000 {
			private[word(simBytes()[i:])] = true
		}
		private[word(simSecret(0))] = true
		shown := 0
		for _, d := range *seen {
			for i := range len(d.Data) - 7 {
				if private[word(d.Data[i:])] {
					shown++
				}
			}
		}
		// The plain run shows that the search works.
		if n.secret != nil && shown > 0 || n.secret == nil && shown < 200_000 {
			t.Errorf("%d private words are on the wire", shown)
		}
	})
}

// Each packet is preceded by all of its copies with one bit flipped.
func TestSealedDataIgnoresEveryBitFlip(t *testing.T) {
	n := newSealedNet(t)
	s := newSimSample(n.pair())
	s.a.delivers(s.b, 1)
	n.Run(time.Millisecond)
	taken := func() uint64 {
		x, _ := s.a.PeerStats(s.a.handle(s.b))
		y, _ := s.b.PeerStats(s.b.handle(s.a))
		return x.PacketsReceived + y.PacketsReceived
	}
	before, genuine := taken(), uint64(0)
	n.Hook = func(d *sim.Datagram) bool {
		if simHeader(d).Type == wire.TypeData {
			genuine++
			for bit := range 8 * len(d.Data) {
				flipped := bytes.Clone(d.Data)
				flipped[bit/8] ^= 1 << (bit % 8)
				n.Inject(sim.Datagram{From: d.From, To: d.To, Data: flipped})
			}
		}
		return true
	}
	s.a.host.RecvBuffer, s.b.host.RecvBuffer = 1<<30, 1<<30
	s.run(1500)
	s.a.holdsNothing()
	s.b.holdsNothing()
	if got := taken() - before; got != genuine || s.b.Stats().Drops["not_authentic"] < 8*1500 {
		t.Errorf("the sessions took %d packets of %d genuine ones; drops %v", got, genuine, s.b.Stats().Drops)
	}
}

// Each bit of an opening is flipped in a run of its own, and the damaged packet
// takes the place of the real one.
func TestSealedOpeningOutlastsEveryBitFlip(t *testing.T) {
	const packets = 4 // Hello, Retry, Hello, Welcome
	for target := range packets {
		for bit, bits := 0, 1; bit < bits; bit += simStride {
			n := newSealedNet(t)
			count := 0
			n.Hook = func(d *sim.Datagram) bool {
				count++
				if count == target+1 {
					bits = 8 * len(d.Data)
					d.Data[bit/8] ^= 1 << (bit % 8)
				}
				return true
			}
			a, b := n.pair()
			a.send(b, nil)
			if err := a.next().Err; err != nil || n.Elapsed() > 100*time.Millisecond {
				t.Fatalf("bit %d of packet %d: after %v: %v", bit, target, n.Elapsed(), err)
			}
			if got := b.receives(nil); got.From != a.LocalAddr() || got.Peer.Context() != 0 {
				t.Fatalf("bit %d of packet %d: the message came from %v", bit, target, got.From)
			}
		}
	}
}

func TestSealedSessionCannotBeReplayed(t *testing.T) {
	for name, between := range map[string]func(*simSample){
		"while it is open": func(*simSample) {},
		"after it closed":  func(s *simSample) { s.a.Close() },
		"after it lapsed":  func(s *simSample) { s.a.net.Run(7 * simTimeout) },
		"into the next session": func(s *simSample) {
			s.a.Close() // its Goodbye is recorded too
			s.a.net.Run(time.Millisecond)
			s.a = s.a.net.openOn(s.a.host, rxd.Config{})
			s.a.delivers(s.b, 1)
		},
		"to a restarted server": func(s *simSample) {
			s.b.crash()
			s.b = s.b.net.openOn(s.b.host, rxd.Config{})
			if _, err := s.b.RegisterKey(s.mem, rxd.RemoteRead|rxd.RemoteWrite, s.key); err != nil {
				s.b.net.t.Fatal(err)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newSealedNet(t)
			seen := n.record()
			s := newSimSample(n.pair())
			s.run(8000)
			between(s)
			n.Run(time.Millisecond)
			n.Hook = nil
			clear(s.mem)
			sessions := s.b.Stats().Peers
			n.replay(*seen)
			s.b.holdsNothing()
			if slices.Max(s.mem) != 0 || s.b.Stats().Peers != sessions {
				t.Errorf("the region has changed, or %d sessions became %d", sessions, s.b.Stats().Peers)
			}
		})
	}
}

// The forger sees the wire, and so knows the ids and can fetch a cookie.
func TestSealedSessionOutlastsForgeries(t *testing.T) {
	n := newSealedNet(t)
	seen := n.record()
	a, b := n.pair()
	a.delivers(b, 1)
	a.post(rxd.Op{Kind: rxd.OpRecv, Peer: a.handle(b)})
	b.post(rxd.Op{Kind: rxd.OpRecv, Peer: b.handle(a)}) // both would fail with the session
	forge := func(d *sim.Datagram, h wire.Header, body []byte) {
		n.Inject(sim.Datagram{From: d.To, To: d.From, Data: h.Append(nil, body)})
	}
	queries := 0
	n.Hook = func(d *sim.Datagram) bool {
		// A Reset makes an endpoint ask. Give it every false answer first.
		if h := simHeader(d); h.Type == wire.TypeHello {
			queries++
			denial := (&wire.Params{MaxMTU: wire.BaseMTU}).Append(nil)
			forge(d, wire.Header{Type: wire.TypeWelcome, Session: h.Number}, denial)
			forge(d, wire.Header{Type: wire.TypeWelcome, Sealed: true, Session: h.Number}, simBytes()[:80])
			for reason := range uint64(wire.RefusedWrongSecret) + 1 {
				forge(d, wire.Header{Type: wire.TypeRefuse, Session: h.Number, Number: reason}, nil)
			}
		}
		return true
	}
	for _, d := range *seen {
		h := simHeader(&d)
		if h.Type != wire.TypeData {
			n.Inject(d)
			continue
		}
		forge(&d, wire.Header{Type: wire.TypeReset, Number: h.Session}, nil)
		back := sim.Datagram{From: d.To, To: d.From}
		goodbye := append(wire.AppendGoodbye(nil, 0), make([]byte, wire.TagLen)...)
		forge(&back, wire.Header{Session: h.Session, Number: 1000}, goodbye)
		forge(&back, wire.Header{Session: h.Session, Number: 1000, Sealed: true}, goodbye)
		n.Inject(sim.Datagram{From: d.From, To: d.To, Data: simHello(1, nil)})
		n.Run(time.Millisecond)
	}
	n.Run(3 * simTimeout)
	a.holdsNothing()
	b.holdsNothing()
	if queries == 0 {
		t.Error("no Reset reached its session")
	}

	// Nor does an opening from the peer's address, by one who lacks the secret.
	impostor := n.open(rxd.Config{Secret: simSecret(1)})
	n.Hook = func(d *sim.Datagram) bool {
		if d.From == impostor.LocalAddr() {
			d.From = a.LocalAddr()
		} else if d.To == a.LocalAddr() {
			n.Inject(sim.Datagram{From: d.From, To: impostor.LocalAddr(), Data: d.Data})
		}
		return true
	}
	impostor.send(b, nil)
	if err := impostor.next().Err; !strings.Contains(fmt.Sprint(err), "secrets most likely differ") {
		t.Errorf("the impostor got %v", err)
	}
	a.holdsNothing()
	b.holdsNothing()
}

// An endpoint holds its own secret, so it could answer its own Hello. It would
// then take itself for the peer, or believe that the peer has restarted.
func TestSealedHelloCannotBeReflected(t *testing.T) {
	n := newSealedNet(t)
	a, b := n.pair()
	n.Faults.Delay = time.Millisecond // the mirror is quicker than the peer
	mirror := simStranger(1)
	var session uint64
	n.Hook = func(d *sim.Datagram) bool {
		switch h := simHeader(d); {
		case d.To == mirror:
			n.Inject(sim.Datagram{From: b.LocalAddr(), To: a.LocalAddr(), Data: d.Data})
		case h.Type == wire.TypeHello:
			n.Inject(sim.Datagram{From: mirror, To: a.LocalAddr(), Data: d.Data})
		case h.Type == wire.TypeData && d.To == b.LocalAddr():
			session = h.Session
		}
		return true
	}
	a.delivers(b, 100)
	a.post(rxd.Op{Kind: rxd.OpRecv, Peer: a.handle(b)}) // fails if the session ends
	reset := wire.Header{Type: wire.TypeReset, Number: session}
	n.Inject(sim.Datagram{From: mirror, To: a.LocalAddr(), Data: reset.Append(nil, nil)})
	a.holdsNothing()
	if reflected := a.Stats().Drops["not_authentic"]; reflected < 2 {
		t.Errorf("only %d Hellos came back", reflected)
	}
}

func TestSealedOpeningOutlastsOneRefusal(t *testing.T) {
	n := newSealedNet(t)
	a, b := n.pair()
	n.Hook = func(d *sim.Datagram) bool {
		refusal := wire.Header{Type: wire.TypeRefuse, Session: simHeader(d).Number, Number: uint64(wire.RefusedByPolicy)}
		n.Inject(sim.Datagram{From: d.To, To: d.From, Data: refusal.Append(nil, nil)})
		n.Hook = nil
		return true
	}
	b.host.Pause()
	n.After(simTimeout/2, b.host.Resume)
	a.send(b, nil)
	a.succeeds(1)
}

// The key log opens every packet, so it shows which key and nonce each had.
func TestSealedNoncesNeverRepeat(t *testing.T) {
	n := newSealedNet(t)
	n.Faults = sim.Faults{Loss: 0.1, Duplicate: 0.05, Reorder: 0.1, Limit: sim.Limit{Rate: 1e10}}
	var log bytes.Buffer
	var ends [2]*simNode
	for i := range ends {
		host := n.NewHost(netip.AddrFrom4([4]byte{10, 1, 0, byte(i + 1)}), netip.AddrFrom4([4]byte{10, 2, 0, byte(i + 1)}))
		host.Rails = true
		ends[i] = n.openOn(host, rxd.Config{KeyLog: &log})
	}
	a, b := ends[0], ends[1]
	seen := n.record()
	for range 2 { // two sessions
		a.delivers(b, 1<<20)
		b.delivers(a, 1<<20)
		n.Run(7 * simTimeout)
	}

	keys, owners := map[uint64]*wire.Key{}, map[string]uint64{}
	for line := range strings.Lines(log.String()) {
		fields := strings.Fields(line)
		session, err1 := strconv.ParseUint(fields[1], 16, 64)
		key, err2 := hex.DecodeString(fields[2])
		if owner, used := owners[fields[2]]; errors.Join(err1, err2) != nil || used && owner != session {
			t.Fatalf("the line %q is malformed, or repeats the key of another session or direction", line)
		}
		keys[session], owners[fields[2]] = wire.NewKey([wire.KeyLen]byte(key)), session
	}
	type nonce struct {
		key    *wire.Key
		path   uint8
		number uint64
	}
	used, phases, paths, updates := map[nonce]bool{}, map[uint64]bool{}, map[uint8]bool{}, 0
	for _, d := range *seen {
		h := simHeader(&d)
		if h.Type != wire.TypeData {
			continue
		}
		if h.KeyPhase != phases[h.Session] {
			keys[h.Session], phases[h.Session] = keys[h.Session].Next(), h.KeyPhase
			updates++
		}
		id := nonce{keys[h.Session], h.Path, h.Number}
		if _, ok := id.key.Open(nil, &h, d.Data); !ok || used[id] {
			t.Fatalf("%+v: authentic %v, nonce used before %v", h, ok, used[id])
		}
		used[id], paths[h.Path] = true, true
	}
	if resent := a.Stats().Retransmits; updates < 10 || len(paths) != 2 || resent == 0 {
		t.Errorf("the run had %d key updates, %d paths and %d resends", updates, len(paths), resent)
	}
}

func TestSecretChangesWithoutDowntime(t *testing.T) {
	n := newSimNet(t)
	n.Faults.Loss = 0.1
	old, fresh := simSecret(0), simSecret(1)
	stages := [][][]byte{{old}, {old, fresh}, {fresh, old}, {fresh}}
	open := func(stage int) *simNode {
		return n.open(rxd.Config{Secret: stages[stage][0], OtherSecrets: stages[stage][1:]})
	}
	server, veteran := open(0), open(0)
	veteran.delivers(server, 1)
	server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Peer: server.handle(veteran)}) // fails if the session ends
	for stage, secrets := range stages {
		if err := server.SetSecrets(secrets[0], secrets[1:]...); err != nil {
			t.Fatal(err)
		}
		if err := veteran.SetSecrets(secrets[0], secrets[1:]...); err != nil {
			t.Fatal(err)
		}
		for other := range stages {
			client := open(other)
			if stage+other == 3 && stage*other == 0 { // no secret in common
				client.send(server, nil)
				if err := client.next().Err; !errors.Is(err, rxd.ErrNotSent) {
					t.Errorf("stage %d to %d: %v", other, stage, err)
				}
				continue
			}
			client.delivers(server, 1000)
			server.delivers(open(other), 1000)
		}
		veteran.delivers(server, 1000)
	}
}

func TestSecretMismatchIsNamed(t *testing.T) {
	for want, secrets := range map[string][2][]byte{
		"secrets most likely differ": {simSecret(0), simSecret(1)},
		"it requires a secret":       {nil, simSecret(1)},
		"it has no secret":           {simSecret(0), nil},
	} {
		t.Run(want, func(t *testing.T) {
			n := newSimNet(t)
			var log bytes.Buffer
			logger := slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
			client := n.open(rxd.Config{Secret: secrets[0], Logger: logger})
			server := n.open(rxd.Config{Secret: secrets[1], Logger: logger})
			seen := n.record()
			client.send(server, []byte("private"))
			err := client.next().Err
			if !errors.Is(err, rxd.ErrUnreachable) || !errors.Is(err, rxd.ErrNotSent) || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v", err)
			}
			if s := server.Stats(); s.Drops["wrong_secret"] == 0 || s.Peers != 0 || n.Elapsed() > 2*time.Second {
				t.Errorf("after %v the server has %d sessions and the drops %v", n.Elapsed(), s.Peers, s.Drops)
			}
			if slices.ContainsFunc(*seen, func(d sim.Datagram) bool { return simHeader(&d).Type == wire.TypeData }) {
				t.Error("a session opened")
			}
			told := fmt.Sprint(err, &log, client.Stats(), client.Info(), server.Stats(), server.Info())
			for _, secret := range secrets {
				for _, form := range []string{"%s", "%x", "%d"} {
					if secret != nil && strings.Contains(told, fmt.Sprintf(form, secret)) {
						t.Errorf("a secret shows in %s", told)
					}
				}
			}
		})
	}
}

func TestSecretMustBeWellFormed(t *testing.T) {
	n := newSimNet(t)
	for want, cfg := range map[string]rxd.Config{
		"Secret has 31 bytes":          {Secret: simSecret(0)[1:]},
		"Secret has 0 bytes":           {Secret: []byte{}},
		"OtherSecrets[1] has 0 bytes":  {Secret: simSecret(0), OtherSecrets: [][]byte{simSecret(1), nil}},
		"Secret is all zeros":          {Secret: make([]byte, rxd.SecretLen)},
		"without Config.Secret":        {OtherSecrets: [][]byte{simSecret(1)}},
		"Libfabric wire cannot be enc": {Secret: simSecret(0), Wire: rxd.Libfabric},
	} {
		cfg.Driver = n.NewHost()
		if _, err := rxd.Open(cfg); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if err := n.open(rxd.Config{}).SetSecrets(simSecret(0)); err == nil {
		t.Error("a plain endpoint took a secret")
	}
	if err := n.open(rxd.Config{Secret: simSecret(0)}).SetSecrets(nil); err == nil {
		t.Error("a sealed endpoint gave up its secret")
	}
}
