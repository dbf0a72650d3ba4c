package stream

import (
	"bytes"
	"io"
	"net"
	"runtime"
	"sync"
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
		eventually(t, "the writer is blocked", func() bool { return client.writer.IsTaken() && unread(server) >= firstWindow })
		if held := unread(server); held != firstWindow {
			t.Fatalf("an unread connection holds %d bytes, want %d", held, firstWindow)
		}
	}
	client, server := r.connect(t)
	transfer(t, client, server, randomBytes(1, 4<<20))
}

func TestBothSidesCanWriteBeforeTheyRead(t *testing.T) {
	client, server := newRig(t, rxd.Config{}).connect(t)
	data := randomBytes(1, 3<<20)
	var sides sync.WaitGroup
	for _, c := range []*Conn{client, server} {
		sides.Go(func() {
			_ = c.SetDeadline(time.Now().Add(20 * time.Second))
			got := make([]byte, len(data))
			_, writeErr := c.Write(data)
			_, readErr := io.ReadFull(c, got)
			if writeErr != nil || readErr != nil || !bytes.Equal(got, data) {
				t.Errorf("Write gave %v and Read %v, want all the bytes", writeErr, readErr)
			}
		})
	}
	sides.Wait()
}

func TestWindowGrowsOnALongPath(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{Middle: true})
	p.Shape(testnet.Shape{Delay: 20 * time.Millisecond})
	r := newRigOn(t, p, rxd.Config{})
	client, server := r.connect(t)
	data := randomBytes(1, 8<<20)
	eventually(t, "the window has grown", func() bool {
		transfer(t, client, server, data)
		return locked(client, client.stream.Room) >= 4*firstWindow
	})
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

func TestARequestAllocatesNothing(t *testing.T) {
	client, server := newRig(t, rxd.Config{}).connect(t)
	go echo(server)
	buf := make([]byte, 500)
	call := func() {
		must(client.Write(buf))
		must(io.ReadFull(client, buf))
	}
	const calls = 2 * firstWindow / 500 // enough to need the window renewed
	allocs := testing.AllocsPerRun(calls-1, call)
	if allocs > 0 && !raceEnabled {
		t.Errorf("a call allocates %v times, want never", allocs)
	}
}
