package stream

import (
	"io"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

func TestUnreadConnectionsHoldUpNoOther(t *testing.T) {
	r := newRig(t, rxd.Config{MaxUnexpected: 1 << 20})
	data := make([]byte, 2*firstWindow)
	for range 40 {
		client, server := r.connect(t)
		go func() { _, _ = client.Write(data) }()
		eventually(t, "the writer is blocked", func() bool { return locked(server, func() bool { return server.window.peerBlocked }) })
		if held := locked(server, func() int { return server.inbox.size }); held != firstWindow {
			t.Fatalf("an unread connection holds %d bytes, want %d", held, firstWindow)
		}
	}
	client, server := r.connect(t)
	transfer(t, client, server, randomBytes(1, 4<<20))
}

func TestWindowGrowsOnALongPath(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{Middle: true})
	p.Shape(testnet.Shape{Delay: 20 * time.Millisecond})
	r := newRigOn(t, p, rxd.Config{})
	client, server := r.connect(t)
	data := randomBytes(1, 8<<20)
	eventually(t, "the window and the bytes in flight have grown", func() bool {
		transfer(t, client, server, data)
		return locked(server, func() bool { return server.window.size >= 8*firstWindow }) &&
			locked(client, func() bool { return client.trunk.outbox.limit > minInFlight })
	})
	check(t, server.Close())
	if grown := r.server.grown.Load(); grown != 0 {
		t.Errorf("%d bytes of the budget are in use after Close, want none", grown)
	}
}

func TestWindowGrowth(t *testing.T) {
	var grown atomic.Int64
	// round has the peer use up the window, and the program read all of it.
	round := func(w *window, blocked bool) {
		n := w.allowed
		w.receive(n)
		w.peerBlocked = blocked
		w.consume(n)
		w.growIfLimiting(&grown)
		w.renew()
	}
	fresh := func() *window { return &window{size: firstWindow, allowed: firstWindow} }

	w := fresh()
	round(w, false)
	if w.size != firstWindow {
		t.Errorf("a window that held nobody back grew to %d", w.size)
	}
	w = fresh()
	w.peerBlocked = true
	w.growIfLimiting(&grown)
	if w.size != firstWindow {
		t.Errorf("a window grew to %d although nothing was read", w.size)
	}
	for i := range 100 {
		w = fresh()
		for range 10 {
			round(w, true)
		}
		if w.allowed != w.size || i == 0 && w.size != maxWindow {
			t.Fatalf("window %d has the size %d and allows %d", i, w.size, w.allowed)
		}
	}
	if grown.Load() > windowBudget {
		t.Errorf("the windows have grown by %d, beyond their budget", grown.Load())
	}
}

func heapInUse() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC() // the first only moves what is pooled aside
	runtime.ReadMemStats(&m)
	return int(m.HeapInuse)
}

func TestTenThousandIdleConnections(t *testing.T) {
	const count, dialers = 10_000, 100
	r, ctx := newRig(t, rxd.Config{}), patient(t)
	before := heapInUse()
	conns := make(chan net.Conn, 2*count)
	var wg sync.WaitGroup
	for range dialers {
		wg.Go(func() {
			buf := make([]byte, 100)
			for range count / dialers {
				client, server := must(r.client.Dial(ctx, r.addr())), must(r.ln.Accept())
				must(client.Write(buf))
				must(server.Write(buf))
				conns <- client
				conns <- server
			}
		})
	}
	wg.Wait()
	buf := make([]byte, 100)
	for range 2 * count {
		c := <-conns
		must(io.ReadFull(c, buf))
		conns <- c
	}
	each := (heapInUse() - before) / count
	t.Logf("%d bytes for both ends of a connection", each)
	if each >= 8<<10 {
		t.Errorf("both ends of an idle connection take %d bytes, want under 8 KiB", each)
	}
	runtime.KeepAlive(conns)
}

func echo(c net.Conn) {
	buf := make([]byte, 1024)
	for {
		n, err := c.Read(buf)
		if err != nil {
			return
		}
		_, _ = c.Write(buf[:n])
	}
}

func messagesSent(c *Conn) int { return locked(c, func() int { return int(c.trunk.outbox.number) }) }

func TestARequestIsOneMessageAndNoAllocation(t *testing.T) {
	client, server := newRig(t, rxd.Config{}).connect(t)
	go echo(server)
	buf := make([]byte, 500)
	call := func() {
		must(client.Write(buf))
		must(io.ReadFull(client, buf))
	}
	const calls = 2 * firstWindow / 500 // enough to need the window renewed
	before := messagesSent(client) + messagesSent(server)
	allocs := testing.AllocsPerRun(calls-1, call)
	if sent := messagesSent(client) + messagesSent(server) - before; sent != 2*calls {
		t.Errorf("%d calls took %d messages, want two each", calls, sent)
	}
	if allocs > 0 && !raceEnabled {
		t.Errorf("a call allocates %v times, want never", allocs)
	}
}

func TestRepliesShareMessages(t *testing.T) {
	const conns, rounds = 50, 20
	r := newRig(t, rxd.Config{})
	var clients, servers []*Conn
	for range conns {
		client, server := r.connect(t)
		clients, servers = append(clients, client), append(servers, server)
		go echo(server)
	}
	// With one thread, sharing does not depend on what else the machine is doing.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	before := messagesSent(servers[0])
	for range rounds {
		k := clients[0].trunk
		k.mu.Lock()
		for _, c := range clients {
			c.credit -= k.outbox.addData(c.id, []byte{1})
		}
		k.flush()
		k.mu.Unlock()
		for _, c := range clients {
			check(t, readError(c))
		}
	}
	if sent := messagesSent(servers[0]) - before; sent > conns*rounds/5 {
		t.Errorf("%d replies to requests that came together took %d messages", conns*rounds, sent)
	}
}

func TestAnUnusedTrunkEnds(t *testing.T) {
	t.Parallel()
	r := newRig(t, rxd.Config{})
	client, server := r.connect(t)
	transfer(t, client, server, randomBytes(1, 1<<20))
	kept, keptServer := rigOf(r.client, open(t, rxd.Config{})).connect(t)
	transfer(t, keptServer, kept, randomBytes(2, 1<<20))
	check(t, client.Close())

	eventually(t, "only the trunk with a connection is left, without buffers", func() bool {
		return len(r.server.allTrunks()) == 0 && len(r.client.allTrunks()) == 1 && postedBuffers(r.client) == 0
	})
	transfer(t, keptServer, kept, randomBytes(3, 1<<20))
	client, server = r.connect(t)
	transfer(t, client, server, randomBytes(4, 100))
}
