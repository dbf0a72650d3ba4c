package rpc

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

// A puppet is a bare endpoint, which sends a node whatever frames a test likes.
type puppet struct {
	*rxd.Endpoint
	t    *testing.T
	ctx  context.Context
	node av.Addr
}

func openPuppet(t *testing.T, n *Node, cfg rxd.Config) *puppet {
	cfg.Addr = "127.0.0.1:0"
	ep := rxdtest.Open(t, cfg)
	return &puppet{Endpoint: ep, t: t, ctx: rxdtest.Context(t), node: rxdtest.Handle(t, ep, n.ep)}
}

func (p *puppet) sendBytes(b []byte) {
	p.t.Helper()
	rxdtest.Must(p.t, p.Send(p.ctx, p.node, b))
}

func (p *puppet) send(f frame) {
	p.t.Helper()
	p.sendBytes(f.append(nil))
}

// want receives the next frame but for queries, which may come at any time.
func (p *puppet) want(k kind, s status) (f frame) {
	p.t.Helper()
	for f.kind = kindQuery; f.kind == kindQuery; {
		entry, err := p.Do(p.ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
		rxdtest.Must(p.t, err)
		rxdtest.Must(p.t, f.parse(entry.Buf))
	}
	if f.kind != k || f.status != s {
		p.t.Fatalf("got a frame of kind %d with status %d, want %d with %d: %.80q", f.kind, f.status, k, s, f.body)
	}
	return f
}

func request(id uint64, method string, size int) frame {
	return frame{kind: kindRequest, id: id, method: []byte(method), body: make([]byte, size)}
}

func TestUnreadableRequestsAreRefused(t *testing.T) {
	server := openServer(t)
	p := openPuppet(t, server, rxd.Config{})
	good, oversized := request(7, "echo", 0), request(7, "echo", large)
	badKey := frame{kind: kindRequest, id: 7, method: good.method, loan: loan{key: 1, size: large}}
	for want, b := range map[string][]byte{
		"version 2":      append([]byte{2}, good.append(nil)[1:]...),
		"cut short":      good.append(nil)[:prefixLen],
		"longer than":    oversized.append(nil),
		"access refused": badKey.append(nil),
	} {
		p.sendBytes(b)
		if f := p.want(kindReply, statusUnreadable); f.id != 7 || !strings.Contains(string(f.body), want) {
			t.Errorf("got the text %q for call %d, want %q for call 7", f.body, f.id, want)
		}
	}
	wantNothingLeft(t, server)
}

func TestStrayMessagesAreDropped(t *testing.T) {
	server := openServer(t)
	p := openPuppet(t, server, rxd.Config{})
	for i := range 2 * postedReceives {
		p.sendBytes(rxdtest.Pattern(i, i%prefixLen))
		p.send(frame{kind: kindReply + kind(i%2), id: uint64(i)})
		p.send(frame{kind: 99})
		_, err := p.Do(p.ctx, rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: p.node, Tag: uint64(i)})
		rxdtest.Must(t, err)
	}
	p.send(request(1, "echo", 0))
	p.want(kindReply, statusOK)
	wantNothingLeft(t, server)
}

func TestRepeatedRequestRunsOnce(t *testing.T) {
	server := openServer(t)
	g, p := addGate(t, server), openPuppet(t, server, rxd.Config{})
	p.send(request(1, "gate", 0))
	p.send(request(1, "gate", 0))
	p.send(frame{kind: kindQuery, id: 1})
	p.send(frame{kind: kindQuery, id: 2})
	if f := p.want(kindReply, statusUnknownCall); f.id != 2 {
		t.Errorf("call %d is said to be unknown, want 2", f.id)
	}
	g.open()
	p.want(kindReply, statusOK)
	wantNothingLeft(t, server)
	if len(g.arrived) != 1 {
		t.Errorf("the handler ran %d times, want once", len(g.arrived))
	}
}

func TestServerEnforcesTheDeadlineItself(t *testing.T) {
	server := openServer(t)
	server.Handle("wait", func(ctx context.Context, _ *Request) ([]byte, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	})
	g, p := addGate(t, server), openPuppet(t, server, rxd.Config{})
	p.send(frame{kind: kindRequest, id: 1, method: []byte("wait"), timeout: 20 * time.Millisecond})
	p.want(kindReply, statusExpired)
	p.send(frame{kind: kindRequest, id: 2, method: []byte("gate"), timeout: 1})
	p.want(kindReply, statusExpired)
	if len(g.arrived) != 0 {
		t.Error("a handler was started after its deadline")
	}
}

func TestOtherPeerCannotEndACall(t *testing.T) {
	server := openServer(t)
	g := addGate(t, server)
	owner, other := openPuppet(t, server, rxd.Config{}), openPuppet(t, server, rxd.Config{})
	owner.send(request(1, "gate", 0))
	served := g.next()
	other.send(frame{kind: kindEnd, id: 1})
	other.send(request(1, "echo", 0))
	other.want(kindReply, statusOK)
	rxdtest.Must(t, served.Err())
}

func TestCallerThatTakesNoRepliesIsBounded(t *testing.T) {
	const limit, size, maxUnacked = 8, 8 << 10, 2 * unackedSlack
	server := openServer(t, MaxCallsPerPeer(limit), func(l *limits) { l.unacked = maxUnacked })
	server.Handle("get", func(context.Context, *Request) ([]byte, error) { return make([]byte, size), nil })
	p := openPuppet(t, server, rxd.Config{MaxUnexpected: 1})
	backlog := func() (unacked, served int) {
		server.mu.Lock()
		defer server.mu.Unlock()
		for _, account := range server.peers {
			unacked, served = max(unacked, account.unacked), max(served, len(account.served))
		}
		return unacked, served
	}
	var sent int
	for ; sent < 3*maxUnacked; sent++ {
		f := request(uint64(sent), "get", 0)
		for p.Inject(p.node, f.append(nil)) != nil {
			rxdtest.Must(t, p.WaitRoom(p.ctx, p.node))
		}
	}
	p.send(request(uint64(sent), "get", 0))
	openClient(t, server).wantEcho(large)
	if unacked, served := backlog(); unacked < maxUnacked || unacked > maxUnacked+limit || served > limit {
		t.Errorf("the server holds %d messages and %d calls, want about %d and at most %d", unacked, served, maxUnacked, limit)
	}
	rxdtest.Must(t, p.Close())
	wantNothingLeft(t, server)
}

func TestStalledUploadsHoldUpNoOther(t *testing.T) {
	const uploads = 20
	server := openNode(t, rxd.Config{PeerTimeout: time.Hour}, MaxHandlers(1))
	server.Handle("echo", echo)
	// This endpoint works only while the test waits on it.
	p := openPuppet(t, server, rxd.Config{ManualProgress: true})
	p.send(request(uploads, "echo", 0))
	p.want(kindReply, statusOK)
	for id := range uint64(uploads) {
		f := frame{kind: kindRequest, id: id, method: []byte("echo"), loan: loan{key: 1, size: fetchWindow / 2}}
		rxdtest.Must(t, p.Inject(p.node, f.append(nil)))
	}
	server.eventually(t, "the uploads have begun, and used up their share of memory", func() bool {
		for _, account := range server.peers {
			if len(account.served) < uploads {
				return false
			}
			if account.fetching.TryAcquire(1) {
				account.fetching.Release(1)
				return false
			}
		}
		return true
	})
	openClient(t, server).wantEcho(large)
	rxdtest.Must(t, p.Close())
	wantNothingLeft(t, server)
}

func TestLentReplyIsHeldUntilItsEnd(t *testing.T) {
	server := openServer(t, MaxCallsPerPeer(1), MaxHandlers(1))
	server.Handle("get", func(context.Context, *Request) ([]byte, error) { return make([]byte, large), nil })
	p := openPuppet(t, server, rxd.Config{})
	p.send(request(1, "get", 0))
	read := rxd.Op{Kind: rxd.OpRead, Peer: p.node, Key: p.want(kindReply, statusOK).loan.key, Buf: make([]byte, large)}
	p.send(request(2, "get", 0))
	p.want(kindReply, statusBusy)
	openClient(t, server).wantEcho(1)
	_, err := p.Do(p.ctx, read)
	rxdtest.Must(t, err)

	p.send(frame{kind: kindEnd, id: 1})
	wantNothingLeft(t, server)
	if _, err := p.Do(p.ctx, read); !errors.Is(err, rxd.ErrAccess) {
		t.Errorf("a read after the end got %v, want ErrAccess", err)
	}
}

func TestBadRepliesFailOnlyTheirCall(t *testing.T) {
	n := openNode(t, rxd.Config{})
	p := openPuppet(t, n, rxd.Config{})
	c := clientOf(t, n, p.Endpoint)
	for _, test := range []struct {
		text     string
		reply    frame
		version  byte
		needsEnd bool
	}{
		{"version 9", frame{}, 9, true},
		{"unknown status 200", frame{status: 200}, version, false},
		{"no longer has this call", frame{status: statusUnknownCall}, version, false},
		{"MaxReply", frame{loan: loan{size: 1 << 63}}, version, true},
		{"access refused", frame{loan: loan{key: 1, size: large}}, version, true},
	} {
		result := c.begin(c.ctx, "any", nil)
		test.reply.kind, test.reply.id = kindReply, p.want(kindRequest, statusOK).id
		p.sendBytes(append([]byte{test.version}, test.reply.append(nil)[1:]...))
		if err := <-result; err == nil || !strings.Contains(err.Error(), test.text) || errors.Is(err, ErrNotSent) {
			t.Errorf("got error %v, want one with %q and without ErrNotSent", err, test.text)
		}
		if test.needsEnd {
			p.want(kindEnd, statusOK)
		}
	}
	// A lent reply that comes too late is handed back.
	p.send(frame{kind: kindReply, id: 5, loan: loan{key: 1, size: large}})
	p.want(kindEnd, statusOK)
	wantNothingLeft(t, n)
}

func TestStuckServerHoldsUpNoOther(t *testing.T) {
	const window = 4
	n := openNode(t, rxd.Config{PeerTimeout: time.Hour}, MaxCallsPerPeer(window))
	p := openPuppet(t, n, rxd.Config{ManualProgress: true})
	p.sendBytes(nil) // opens the session, after which the puppet is deaf
	stuck := clientOf(t, n, p.Endpoint)
	for range 10 * window {
		ctx, cancel := context.WithTimeout(stuck.ctx, time.Millisecond)
		if err := stuck.try(ctx, "any", nil); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got error %v, want the deadline's", err)
		}
		cancel()
	}
	n.eventually(t, "the window bounds what is queued", func() bool {
		account := n.peers[stuck.server]
		return account == nil || account.users <= window
	})
	clientOf(t, n, openServer(t).ep).wantEcho(large)
}
