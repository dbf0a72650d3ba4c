package diag

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// A rawClient speaks the protocol by hand.
type rawClient struct {
	*rxd.Endpoint
	t      *testing.T
	ctx    context.Context
	server av.Addr
}

func (s *testServer) raw(t *testing.T, cfg rxd.Config) *rawClient {
	cfg.Addr = loopback
	ep, err := rxd.Open(cfg)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(func() { cancel(); ep.Close() })
	server, err := ep.AV().Insert(s.ep.LocalAddr())
	if err != nil {
		t.Fatal(err)
	}
	return &rawClient{ep, t, ctx, server}
}

func (c *rawClient) send(tag uint64, b []byte) {
	c.t.Helper()
	if _, err := c.Do(c.ctx, rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: tag, Peer: c.server, Buf: b}); err != nil && !errors.Is(err, rxd.ErrTruncated) {
		c.t.Fatal(err)
	}
}

func (c *rawClient) start(b []byte) error {
	c.t.Helper()
	c.send(tagStart, b)
	return c.started()
}

func (c *rawClient) started() error {
	c.t.Helper()
	e, err := c.Do(c.ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Alloc, Tag: tagStarted})
	if err != nil {
		c.t.Fatal(err)
	}
	_, err = parseReply(e.Buf)
	return err
}

func startOf(t Test) []byte { return encodeRequest(request{Test: t}) }

func (s *testServer) stillServes(t *testing.T) {
	t.Helper()
	if _, err := flood(t, s.dial(t, ClientConfig{}), Send, 64, 3); err != nil {
		t.Fatal(err)
	}
}

// A ping that was on its way when its test ended, or its server restarted, arrives before the next start.
func TestAStaleMessageIsNotEchoed(t *testing.T) {
	for _, wire := range []rxd.Wire{rxd.Native, rxd.Libfabric} {
		ep := rxd.Config{Wire: wire}
		c := startServer(t, ServerConfig{Endpoint: ep}).dial(t, ClientConfig{Endpoint: ep})
		r := c.flows[0].transport.(*reliable)
		for op, stale := range map[Op]rxd.Op{Send: {}, Tagged: {Flags: rxd.Tagged, Tag: tagData}} {
			stale.Kind, stale.Peer, stale.Buf = rxd.OpSend, r.server, make([]byte, 64)
			if _, err := r.loop.ep.Do(t.Context(), stale); err != nil {
				t.Fatal(err)
			}
			if p, err := flood(t, c, op, 64, 3); err != nil {
				t.Errorf("%s on the %v wire: %+v, %v", op, wire, p.Counts, err)
			}
		}
	}
}

func TestAbsurdRequestsAreRefused(t *testing.T) {
	s := startServer(t, ServerConfig{Memory: 8 << 20})
	c := s.raw(t, rxd.Config{})
	for _, bad := range []struct {
		request []byte
		want    string
	}{
		{nil, "malformed"},
		{[]byte("\x1b[2J"), "malformed"},
		{[]byte(`{"version":3,"test":[]}`), "upgrade"},
		{[]byte(`{"version":4,"test":{"size":1e99}}`), "malformed"},
		{bytes.Repeat([]byte(" "), 1<<20), "over the limit"},
		{startOf(Test{Mode: "sideways", Op: Send, Window: 1}), "unknown mode"},
		{startOf(Test{Mode: Forward, Op: "\x1b", Window: 1}), "unknown operation"},
		{startOf(Test{Mode: Forward, Op: Send, Size: -1, Window: 1}), "size"},
		{startOf(Test{Mode: Forward, Op: Atomic, Size: 0, Window: 1}), "atomic"},
		{startOf(Test{Mode: Forward, Op: Send, Window: 0}), "window"},
		{startOf(Test{Mode: Forward, Op: Send, Window: MaxWindow}), "--max-memory"},
		{startOf(Test{Mode: Bidir, Op: Send, Size: MaxSize, Window: MaxWindow, Verify: true}), "--max-memory"},
	} {
		err := c.start(bad.request)
		wantPeerError(t, err, bad.want)
		if strings.Contains(err.Error(), "\x1b") {
			t.Errorf("%q is not escaped", err)
		}
	}
	s.stillServes(t)
}

func TestMemoryComesBack(t *testing.T) {
	t.Parallel()
	s := startServer(t, ServerConfig{Memory: 16 << 20, Endpoint: rxd.Config{PeerTimeout: time.Second}})
	big := startOf(Test{Mode: Forward, Op: Write, Size: 3 << 20, Window: 1})
	first, second := s.raw(t, rxd.Config{ManualProgress: true}), s.raw(t, rxd.Config{})
	for range 2 { // a client's next test takes the place of its last
		if err := first.start(big); err != nil {
			t.Fatal(err)
		}
	}
	wantPeerError(t, second.start(big), "try later")
	// Nobody polls the first now, so it is as silent as if it had been killed.
	for !strings.Contains(s.nextServed(t).Error, "unreachable") {
	}
	if err := second.start(big); err != nil {
		t.Fatal(err)
	}
}

func TestStrayMessagesAreDiscarded(t *testing.T) {
	t.Parallel()
	s := startServer(t, ServerConfig{})
	c := s.raw(t, rxd.Config{})
	for _, tag := range []uint64{0, tagEnd, tagData, tagEnded} {
		c.send(tag, make([]byte, 1000))
	}
	if err := c.Send(c.ctx, c.server, make([]byte, 1<<20)); err != nil { // it waits to be taken
		t.Fatal(err)
	}
	c.Close()
	for s.ep.Stats().Unexpected > 0 {
		time.Sleep(10 * time.Millisecond)
		if c.ctx.Err() != nil {
			t.Fatalf("%d bytes still wait", s.ep.Stats().Unexpected)
		}
	}
	s.stillServes(t)
}

func TestAClientThatTakesNoReplies(t *testing.T) {
	s := startServer(t, ServerConfig{})
	c := s.raw(t, rxd.Config{MaxUnexpected: 1})
	const requests = 3000 // far more replies than it has room for
	for range requests {
		c.send(tagStart, nil)
		s.nextServed(t)
	}
	s.stillServes(t)
	// What the server had kept for it comes ahead of the answer to a valid request.
	replies := 0
	for ; c.started() != nil; replies++ {
		c.send(tagStart, startOf(Test{Mode: Forward, Op: Send, Window: 1}))
	}
	if replies > requests/2 {
		t.Errorf("%d replies were kept", replies)
	}
}

func TestDatagramAnswersAreNoLonger(t *testing.T) {
	s := startServer(t, ServerConfig{})
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(s.ep.LocalAddr()))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	send := func(k kind, size int) {
		b := make([]byte, size)
		header{kind: k, verify: true, seq: 7}.put(b)
		if _, err := conn.Write(b); err != nil {
			t.Fatal(err)
		}
	}
	// None of these has an answer, so the first to come is the query's.
	send(kindQuery, statusLen-1)
	send(kindPong, 100)
	send(kindStatus, 100)
	send(kindData, 100)
	send(99, 100)
	send(kindQuery, statusLen)
	b := make([]byte, 200)
	if err := conn.SetReadDeadline(time.Now().Add(patience)); err != nil {
		t.Fatal(err)
	}
	n, err := conn.Read(b)
	if got, _ := parseStatus(b[:n]); err != nil || n != statusLen || got.Received != 1 || got.Corrupt != 1 {
		t.Errorf("%d bytes, %+v, %v; want the status of one corrupt datagram", n, got, err)
	}
}

func TestAnEncryptedServerIgnoresDatagrams(t *testing.T) {
	t.Parallel()
	s := startServer(t, ServerConfig{Endpoint: rxd.Config{Secret: encrypted.Secret}})
	_, err := flood(t, s.dial(t, ClientConfig{Datagram: true, Timeout: 200 * time.Millisecond}), Send, 64, 1)
	wantPeerError(t, err, "secret")
}

func TestDatagramFlowsAreBounded(t *testing.T) {
	r := newResponder(&sinkLink{}).(*responder)
	r.flow(flowKey{test: 1}).Received++
	for i := range 10 * maxClients {
		r.flow(flowKey{}).Received++
		r.flow(flowKey{test: uint16(2 + i)})
	}
	if idle, live := r.flow(flowKey{test: 1}).Received, r.flow(flowKey{}).Received; idle != 0 || live != 10*maxClients {
		t.Errorf("the idle flow has counted %d, and the live one %d", idle, live)
	}
}

func TestOneHostCannotTakeAllTheMemory(t *testing.T) {
	s := &Server{cfg: ServerConfig{Memory: DefaultMemory}, tests: make(map[av.Addr]*serving)}
	greedy, other := netip.MustParseAddrPort("192.0.2.1:1"), netip.MustParseAddr("192.0.2.2")
	for size := MaxSize; size > 0; size /= 2 {
		test := Test{Mode: Forward, Op: Write, Size: size, Window: 1}
		for s.admit(test, greedy.Addr()) == nil {
			s.tests[av.Addr(len(s.tests))] = &serving{party: &party{Test: test}, client: greedy}
		}
	}
	if err := s.admit(Test{Mode: Forward, Op: Send, Size: 64 << 20, Window: 2}, other); err != nil {
		t.Errorf("beside %d tests of one host: %v", len(s.tests), err)
	}
}

func TestOneHostCannotTakeAllTheSessions(t *testing.T) {
	c := sessionCounts{open: make(map[netip.Addr]int)}
	greedy, other := netip.MustParseAddrPort("192.0.2.1:1"), netip.MustParseAddrPort("192.0.2.2:1")
	for range maxClientsOfHost {
		c.count(rxd.PeerEvent{Addr: greedy})
	}
	if c.hasRoom(greedy) || !c.hasRoom(other) {
		t.Error("want room for the other host alone")
	}
	c.count(rxd.PeerEvent{Addr: greedy, Err: rxd.ErrUnreachable})
	if !c.hasRoom(greedy) {
		t.Error("a session that has ended still counts")
	}
}

func TestCleanTestsCountNoErrors(t *testing.T) {
	s := startServer(t, ServerConfig{})
	c := s.dial(t, ClientConfig{})
	for _, op := range Ops {
		_, pingErr := flood(t, c, op, AtomicSize, 3)
		_, streamErr := c.Stream(t.Context(), brief(Bidir, op, AtomicSize), 0, nil)
		if err := errors.Join(pingErr, streamErr); err != nil {
			t.Fatal(err)
		}
	}
	c.Close()
	if counted := s.ep.Stats().Errors; counted != (rxd.Errors{}) {
		t.Errorf("the server counted %+v", counted)
	}
}

func TestATestTakesNoStrangersMessages(t *testing.T) {
	s := startServer(t, ServerConfig{})
	stranger, second := s.raw(t, rxd.Config{}), s.dial(t, ClientConfig{})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var others sync.WaitGroup
	o := Test{Mode: Forward, Op: Send, Size: 64, Window: 64, Duration: time.Hour}
	begin := sync.OnceFunc(func() {
		others.Go(func() {
			defer cancel()
			for _, size := range []int{64, 1, 1000} {
				if err := stranger.Send(stranger.ctx, stranger.server, make([]byte, size)); err != nil {
					t.Error(err)
				}
			}
			if span, err := second.Stream(t.Context(), brief(Forward, Send, 64), 0, nil); err != nil || span.Received != span.Sent {
				t.Errorf("the second: %+v, %v", span, err)
			}
		})
	})
	span, err := s.dial(t, ClientConfig{}).Stream(ctx, o, time.Millisecond, func(Span) { begin() })
	others.Wait()
	if err != nil || span.Received != span.Sent {
		t.Errorf("the first: %+v, %v", span, err)
	}
}
