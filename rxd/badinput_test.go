package rxd_test

import (
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

// wantErrorSaying checks that err has each of the words, and matches kind if that is not nil.
func wantErrorSaying(t *testing.T, err, kind error, words ...string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) {
		t.Errorf("got error %v, want %v with the words %q", err, kind, words)
		return
	}
	for _, w := range words {
		if !strings.Contains(err.Error(), w) {
			t.Errorf("the error %q does not say %q", err, w)
		}
	}
}

func TestOpenNamesTheWrongSetting(t *testing.T) {
	secret := []byte(strings.Repeat("s", rxd.SecretLen))
	taken := rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort}).LocalAddr().String()
	for _, c := range []struct {
		cfg  rxd.Config
		says string
	}{
		{rxd.Config{Addr: "127.0.0.1"}, "missing port"},
		{rxd.Config{Addr: "127.0.0.1:65536"}, "65536"},
		{rxd.Config{Addr: taken}, taken},
		{rxd.Config{Wire: 9}, "Config.Wire"},
		{rxd.Config{Secret: []byte{}}, "Config.Secret has 0 bytes"},
		{rxd.Config{Secret: secret[1:]}, "Config.Secret has 31 bytes"},
		{rxd.Config{Secret: secret, OtherSecrets: [][]byte{secret, nil}}, "Config.OtherSecrets[1]"},
		{rxd.Config{OtherSecrets: [][]byte{secret}}, "without Config.Secret"},
		{rxd.Config{Secret: secret, Wire: rxd.Libfabric}, "cannot be encrypted"},
		{rxd.Config{PeerTimeout: -time.Second}, "Config.PeerTimeout"},
		{rxd.Config{PeerTimeout: 10}, "Config.PeerTimeout is 10ns"},
		{rxd.Config{TxDepth: -1}, "Config.TxDepth"},
		{rxd.Config{RxDepth: -1}, "Config.RxDepth"},
		{rxd.Config{MaxPeers: -1}, "Config.MaxPeers"},
		{rxd.Config{MaxUnexpected: -1}, "Config.MaxUnexpected"},
		{rxd.Config{MaxMessage: -1}, "Config.MaxMessage"},
		{rxd.Config{EagerLimit: -1}, "Config.EagerLimit"},
		{rxd.Config{EagerLimit: 64<<10 + 1}, "Config.EagerLimit"},
	} {
		if c.cfg.Addr == "" {
			c.cfg.Addr = anyLoopbackPort
		}
		_, err := rxd.Open(c.cfg)
		wantErrorSaying(t, err, nil, "rxd: open", c.says)
	}
	for _, c := range []struct {
		cfg  rxd.Config
		n    int
		says string
	}{
		{rxd.Config{}, 0, "0 contexts"},
		{rxd.Config{}, 257, "257 contexts"},
		{rxd.Config{RxCQ: cq.New(1)}, 2, "RxCQ must be nil"},
		{rxd.Config{Wire: rxd.Libfabric}, 2, "no contexts"},
	} {
		c.cfg.Addr = anyLoopbackPort
		_, err := rxd.OpenContexts(c.cfg, c.n)
		wantErrorSaying(t, err, nil, c.says)
	}
}

// wantRefusal checks that each way of starting op refuses it.
func wantRefusal(t *testing.T, s *rxdtest.Side, op rxd.Op, kind error, says string) {
	t.Helper()
	if op.Kind != rxd.OpRecv && op.Peer == av.Any {
		op.Peer = s.Peer
	}
	n, err := s.Post(op)
	wantErrorSaying(t, err, kind, op.Kind.String(), says)
	m, err := s.PostAfter(new(cq.Counter), 0, op)
	wantErrorSaying(t, err, kind, op.Kind.String(), says)
	if n+m != 0 {
		t.Fatalf("%+v was accepted", op)
	}
	if op.Flags&(rxd.Silent|rxd.MultiRecv) == 0 {
		_, err = s.Do(s.Ctx, op)
		wantErrorSaying(t, err, kind, op.Kind.String(), says)
	}
}

func TestUnusedFieldsAndFlagsAreNamed(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{})
	word := make([]byte, 8)
	fields := map[string]rxd.Op{
		"Tag": {Tag: 1}, "Ignore": {Ignore: 1}, "Data": {Data: 1},
		"Key": {Key: 1}, "Offset": {Offset: 1}, "Spans": {Spans: []rxd.Span{{}}},
		"AtomicOp": {AtomicOp: rxd.AtomicSum}, "Datatype": {Datatype: rxd.Int8},
		"Operand": {Operand: 1}, "Compare": {Compare: 1}, "CompareBuf": {CompareBuf: word}, "Result": {Result: word},
	}
	const remote, atomic = " Key Offset Spans ", " Key Offset Spans AtomicOp Datatype Operand "
	for kind, uses := range map[rxd.Kind]struct {
		fields string
		flags  rxd.Flags
	}{
		rxd.OpSend:    {" Tag Data ", rxd.Inject | rxd.DeliveryComplete | rxd.HasData | rxd.Tagged},
		rxd.OpRecv:    {" Tag Ignore ", rxd.Tagged | rxd.Alloc | rxd.MultiRecv | rxd.Peek | rxd.Claim | rxd.Discard},
		rxd.OpWrite:   {remote + "Data ", rxd.Inject | rxd.DeliveryComplete | rxd.HasData},
		rxd.OpRead:    {remote, 0},
		rxd.OpAtomic:  {atomic, rxd.Inject | rxd.DeliveryComplete},
		rxd.OpFetch:   {atomic + "Result ", rxd.Inject},
		rxd.OpCompare: {atomic + "Result Compare CompareBuf ", rxd.Inject},
	} {
		for name, op := range fields {
			op.Kind = kind
			if !strings.Contains(uses.fields, " "+name+" ") {
				wantRefusal(t, p.A, op, nil, "field "+name)
			}
		}
		for flag := rxd.Flags(1); flag != 0; flag <<= 1 {
			if flag&(uses.flags|rxd.More|rxd.Silent) == 0 && (flag != rxd.Unordered || kind == rxd.OpRecv) {
				wantRefusal(t, p.A, rxd.Op{Kind: kind, Flags: flag}, nil, "flag "+flag.String())
			}
		}
	}
	if n := p.A.Stats().PacketsSent; n != 0 {
		t.Errorf("refused operations sent %d packets", n)
	}
}

func TestIllFormedOperations(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{TxDepth: 1, RxDepth: 1})
	info, b := p.A.Info(), make([]byte, 1<<16)
	sum := func(op rxd.Op) rxd.Op {
		op.AtomicOp, op.Datatype = rxd.AtomicSum, rxd.Uint64
		return op
	}
	for _, c := range []struct {
		op   rxd.Op
		kind error
		says string
	}{
		{rxd.Op{}, nil, "Kind"},
		{rxd.Op{Kind: 200}, nil, "Kind"},
		{rxd.Op{Kind: rxd.OpSend, Buf: b, Bufs: [][]byte{b}}, nil, "Buf and Bufs"},
		{rxd.Op{Kind: rxd.OpSend, Tag: 1}, nil, "Tag needs the flag Tagged"},
		{rxd.Op{Kind: rxd.OpRecv, Ignore: 1}, nil, "Ignore needs the flag Tagged"},
		{rxd.Op{Kind: rxd.OpWrite, Data: 1}, nil, "HasData"},
		{rxd.Op{Kind: rxd.OpSend, Flags: rxd.Inject, Buf: b[:info.MaxInject+1]}, rxd.ErrTooLarge, "Inject"},
		{rxd.Op{Kind: rxd.OpSend, Flags: rxd.Silent}, nil, "Silent needs"},
		{rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, Buf: b}, nil, "field Buf"},
		{rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Peek, Bufs: [][]byte{b}}, nil, "field Bufs"},
		{rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc | rxd.Peek}, nil, "Alloc|Peek"},
		{rxd.Op{Kind: rxd.OpRecv, Flags: rxd.MultiRecv}, nil, "needs a Buf"},
		{rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc | rxd.Silent, Counter: new(cq.Counter)}, nil, "lose the result"},
		{rxd.Op{Kind: rxd.OpRead, Key: 1, Spans: []rxd.Span{{}}}, nil, "Spans and Key"},
		{rxd.Op{Kind: rxd.OpRead, Spans: make([]rxd.Span, info.MaxSpans+1)}, rxd.ErrTooLarge, "Spans"},
		{rxd.Op{Kind: rxd.OpRead, Buf: b[:4], Spans: []rxd.Span{{Len: 3}}}, nil, "add up"},
		{rxd.Op{Kind: rxd.OpRead, Buf: b[:4], Spans: []rxd.Span{{Len: -1}, {Len: 5}}}, nil, "add up"},
		{rxd.Op{Kind: rxd.OpAtomic, AtomicOp: rxd.AtomicSum}, nil, "Datatype"},
		{rxd.Op{Kind: rxd.OpAtomic, Datatype: rxd.Int8}, nil, "AtomicOp"},
		{rxd.Op{Kind: rxd.OpAtomic, Datatype: rxd.Int8, AtomicOp: rxd.AtomicRead}, nil, "AtomicRead"},
		{rxd.Op{Kind: rxd.OpFetch, Datatype: rxd.Int8, AtomicOp: rxd.AtomicSwapEq}, nil, "AtomicSwapEq"},
		{sum(rxd.Op{Kind: rxd.OpCompare}), nil, "AtomicSum"},
		{rxd.Op{Kind: rxd.OpAtomic, Datatype: rxd.Float32, AtomicOp: rxd.AtomicXor}, errors.ErrUnsupported, "AtomicXor on Float32"},
		{rxd.Op{Kind: rxd.OpAtomic, Datatype: rxd.Complex64, AtomicOp: rxd.AtomicMin}, errors.ErrUnsupported, "AtomicMin on Complex64"},
		{rxd.Op{Kind: rxd.OpAtomic, Datatype: rxd.Complex128, AtomicOp: rxd.AtomicSum}, nil, "use Buf"},
		{rxd.Op{Kind: rxd.OpFetch, Datatype: rxd.Int8, AtomicOp: rxd.AtomicRead, Operand: 1}, nil, "field Operand"},
		{sum(rxd.Op{Kind: rxd.OpFetch, Flags: rxd.Silent, Counter: new(cq.Counter)}), nil, "use Result"},
		{sum(rxd.Op{Kind: rxd.OpAtomic, Operand: 1, Buf: b[:8]}), nil, "both a scalar"},
		{sum(rxd.Op{Kind: rxd.OpAtomic, Buf: b[:12]}), nil, "whole number of Uint64"},
		{sum(rxd.Op{Kind: rxd.OpAtomic, Buf: b[:info.MaxAtomic+8]}), rxd.ErrTooLarge, "atomic"},
		{sum(rxd.Op{Kind: rxd.OpFetch, Buf: b[:16], Result: b[:8]}), nil, "Result has 8"},
		{rxd.Op{Kind: rxd.OpCompare, Datatype: rxd.Int8, AtomicOp: rxd.AtomicSwapEq, Buf: b[:2], Result: b[:2]}, nil, "CompareBuf has 0"},
	} {
		wantRefusal(t, p.A, c.op, c.kind, c.says)
	}
	wantErrorSaying(t, p.A.Inject(p.A.Peer, b), rxd.ErrTooLarge, "65536")
	_, err := p.A.PostAfter(nil, 0, rxd.Op{Kind: rxd.OpRecv})
	wantErrorSaying(t, err, nil, "counter")
	_, err = p.A.Do(p.A.Ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.MultiRecv, Buf: b})
	wantErrorSaying(t, err, nil, "Do", "MultiRecv")

	// Nothing above took room, and a batch stops at its first bad operation.
	send := rxd.Op{Kind: rxd.OpSend, Peer: p.A.Peer, ID: 1}
	if n, err := p.A.Post(send, rxd.Op{Kind: rxd.OpRecv}, rxd.Op{}, send); n != 2 || err == nil {
		t.Fatalf("Post took %d operations (%v), want 2", n, err)
	}
	p.A.Want(1, nil)
	p.A.WantNoEntry()
}

func TestBadPeerHandles(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{})
	wantErrorSaying(t, p.A.Send(p.A.Ctx, av.Any, nil), nil, "needs a Peer")
	wantRefusal(t, p.A, rxd.Op{Kind: rxd.OpRecv, Peer: 1 << 40}, av.ErrUnknown, "peer")

	rxdtest.Must(t, p.A.Send(p.A.Ctx, p.A.Peer, nil))
	rxdtest.Must(t, p.A.AV().Remove(p.A.Peer))
	wantRefusal(t, p.A, rxd.Op{Kind: rxd.OpSend}, av.ErrUnknown, "peer")
	wantErrorSaying(t, p.A.WaitRoom(p.A.Ctx, p.A.Peer), av.ErrUnknown)
}

func TestPeerOfAnotherFamily(t *testing.T) {
	h := testnet.NewHost(t)
	p := rxdtest.Join(t, openInHost(t, h, rxd.Config{Addr: anyLoopbackPort}), openInHost(t, h, rxd.Config{Addr: "[::1]:0"}))
	wantRefusal(t, p.A, rxd.Op{Kind: rxd.OpSend}, nil, "address family")
	wantRefusal(t, p.B, rxd.Op{Kind: rxd.OpSend}, nil, "address family")
}

func TestBadRegistrations(t *testing.T) {
	e := rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort})
	for _, access := range []rxd.Access{0, 4} {
		_, err := e.Register(nil, access)
		wantErrorSaying(t, err, nil, "RemoteRead")
	}
	r, err := e.RegisterKey(nil, rxd.RemoteRead, 7)
	rxdtest.Must(t, err)
	_, err = e.RegisterKey(nil, rxd.RemoteRead, 7)
	wantErrorSaying(t, err, nil, "key 0x7")
	rxdtest.Must(t, r.Close())
	_, err = e.RegisterKey(nil, rxd.RemoteRead, 7)
	rxdtest.Must(t, err)

	// A second Close must not take the key from its new owner.
	wantErrorSaying(t, r.Close(), net.ErrClosed)
	rxdtest.Join(t, e, e).A.Run(rxd.Op{Kind: rxd.OpRead, Key: 7})
}

func TestRefusedAccessSaysWhy(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{})
	key := p.B.Expose(make([]byte, 64), rxd.RemoteWrite).Key()
	for says, op := range map[string]rxd.Op{
		"key":   {Kind: rxd.OpWrite, Key: key + 1},
		"range": {Kind: rxd.OpWrite, Key: key, Offset: 65},
		"right": {Kind: rxd.OpRead, Key: key},
		"align": {Kind: rxd.OpAtomic, Key: key, Offset: 2, AtomicOp: rxd.AtomicSum, Datatype: rxd.Int32},
	} {
		wantErrorSaying(t, p.A.Fail(op, rxd.ErrAccess).Err, nil, says)
	}
}

func TestStrayDatagramsAreCountedDrops(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{})
	p.A.Sync()
	c, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(p.B.LocalAddr()))
	rxdtest.Must(t, err)
	defer c.Close()
	for i := range 100 {
		_, err := c.Write(rxdtest.Pattern(i, i*i/2))
		rxdtest.Must(t, err)
		rxdtest.Eventually(t, "the datagram is counted", func() bool {
			var drops uint64
			for reason, n := range p.B.Stats().Drops {
				if reason != "duplicate" {
					drops += n
				}
			}
			return drops == uint64(i+1)
		})
	}
	p.A.Sync()
	if p.B.Stats().Peers != 1 {
		t.Errorf("there are %d sessions, want 1", p.B.Stats().Peers)
	}
}
