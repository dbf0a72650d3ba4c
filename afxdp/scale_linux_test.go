package afxdp

import (
	"bytes"
	"context"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

func TestEveryQueueReceivesAndWakes(t *testing.T) {
	needKernel(t, 5, 15, "a veth that tells its queues")
	eachVariant(t, []int{4}, func(t *testing.T, v variant) {
		p := newPair(t, testnet.Config{Queues: 4, NoTxChecksum: true, StaticNeighbours: true})
		sleeper := linktest.NewSleeper(t)
		open(t, p.A, v.driver(), v.addr(p.A)) // so that x is not on the first port
		x := open(t, p.A, v.driver(), v.addr(p.A))
		busy := make(map[int]bool)
		for i := range 100 {
			s := open(t, p.B, udpx.Sockets{}, v.addr(p.B))
			linktest.Poll(t, x)
			ready := sleeper.Arm(x)
			linktest.Send(t, s, linktest.To(x), []byte{byte(i)})
			if !ready && !sleeper.Park(10*time.Second) {
				t.Fatal("no wake-up")
			}
			if !v.generic {
				busy[awaitQueue(t, x)] = true
			}
			linktest.Recv(t, x, 1)
			must(t, s.Close())
		}
		// One checksum in 65536 looks unfinished by chance.
		if _, rx := framed(x); rx < 99 || !v.generic && len(busy) != 4 {
			t.Errorf("%d of 100 flows came by XDP, on queues %v", rx, busy)
		}
	})
}

// watches counts the descriptors in all of the process's epoll sets.
func watches(t *testing.T) (n int) {
	files, err := filepath.Glob("/proc/self/fdinfo/*")
	must(t, err)
	for _, file := range files {
		info, _ := os.ReadFile(file) // the directory's own descriptor is gone
		n += bytes.Count(info, []byte("tfd:"))
	}
	return n
}

func TestManyQueuesCostNoMore(t *testing.T) {
	needKernel(t, 5, 15, "a veth that tells its queues")
	// Each descriptor that Arm hands to the waker is a system call at every sleep.
	watched := make(map[int]int)
	for _, queues := range []int{1, 64} {
		p := newPair(t, testnet.Config{Queues: queues, StaticNeighbours: true})
		x := open(t, p.A, Driver{Interface: "eth0", Mode: Copy}, p.A.IPv4)
		if layout := x.(*link).legs[0].nic.layout; layout.Queues != queues || layout.Memory() >= 128<<20 {
			t.Errorf("%d of %d queues lock %d MiB", layout.Queues, queues, layout.Memory()>>20)
		}
		first, second := linktest.NewSleeper(t), linktest.NewSleeper(t)
		first.Arm(x)
		before := watches(t)
		second.Arm(x)
		watched[queues] = watches(t) - before
		deliver(t, open(t, p.B, udpx.Sockets{}, p.B.IPv4), x, linktest.To(x), 100)
	}
	if watched[1] == 0 || watched[64] != watched[1] {
		t.Errorf("a sleep watches %d descriptors with one queue, and %d with 64", watched[1], watched[64])
	}
}

const contextOffset = 3

func openContexts(t *testing.T, h host, d Driver, a netip.Addr, n int) (links []udpx.Link) {
	t.Helper()
	cfg := udpx.LinkConfig{Addr: netip.AddrPortFrom(a, 0), Contexts: n, ContextOffset: contextOffset}
	for cfg.Context = range n {
		l, err := tryOpen(t, h, d, cfg)
		must(t, err)
		links, cfg.Addr = append(links, l), l.Info().LocalAddr
	}
	return links
}

// wantContextsSteered checks that XDP brings each datagram from src to the
// context that it names.
func wantContextsSteered(t *testing.T, src udpx.Link, contexts []udpx.Link) {
	t.Helper()
	r := linktest.To(contexts[0])
	settle(t, src, contexts[0], r)
	send := func(data []byte, want int) {
		t.Helper()
		_, before := framed(contexts[want])
		linktest.Send(t, src, r, data)
		got := linktest.Recv(t, contexts[want], 1)[0]
		if _, rx := framed(contexts[want]); !bytes.Equal(got.Data, data) || rx != before+1 {
			t.Errorf("context %d got %x for %x, or not by XDP", want, got.Data, data)
		}
	}
	for i := range contexts {
		send([]byte{1, 1, 1, byte(i)}, i)
		send(bytes.Repeat([]byte{byte(i)}, src.MaxPayload(r)), i)
	}
	send([]byte{1, 1, 1, byte(contexts[0].(*link).bound.context.Count)}, 0)
	send([]byte{1, 1, 1, 255}, 0)
	send([]byte{1, 1, 1}, 0)
	for _, l := range contexts {
		linktest.Quiet(t, l)
	}
}

func TestContexts(t *testing.T) {
	eachVariant(t, []int{4}, func(t *testing.T, v variant) {
		mtu := map[bool]int{false: 1500, true: 9000}[v.generic == v.ipv6]
		if mtu > 1500 {
			needKernel(t, 6, 6, "multi-buffer frames")
		}
		p := newPair(t, testnet.Config{Queues: v.queues, MTU: mtu, StaticNeighbours: true})
		src, contexts := open(t, p.B, v.driver(), v.addr(p.B)), openContexts(t, p.A, v.driver(), v.addr(p.A), 5)
		wantContextsSteered(t, src, contexts)

		// The contexts count as one of the two endpoints.
		other := open(t, p.A, v.driver(), v.addr(p.A))
		deliver(t, src, other, linktest.To(other), 10)
		must(t, other.Close())
		_, err := tryOpen(t, p.A, v.driver(), udpx.LinkConfig{Contexts: 2})
		wantError(t, err, "room for 1 more contexts, not 2")

		must(t, contexts[4].Close())
		wantContextsSteered(t, src, contexts[:4])
	})
}

func TestContextsFallBackTogether(t *testing.T) {
	p := newPair(t, testnet.Config{})
	for i, l := range openContexts(t, p.A, Driver{Interface: "eth0"}, p.A.IPv4, 2) {
		reason := []string{"no zero-copy support", "first context does not use AF_XDP"}[i]
		if info := l.Info(); info.Name != "sockets" || !strings.Contains(info.Fallback, reason) {
			t.Errorf("context %d has %+v, want sockets because %s", i, info, reason)
		}
	}
}

func TestScalableEndpoint(t *testing.T) {
	p := newPair(t, testnet.Config{Queues: 4, StaticNeighbours: true})
	var contexts []*rxd.Endpoint
	var err error
	p.A.Do(func() {
		contexts, err = rxd.OpenContexts(rxd.Config{Addr: netip.AddrPortFrom(p.A.IPv4, 0).String(), Driver: small}, 4)
	})
	must(t, err)
	for _, ep := range contexts {
		defer ep.Close()
	}
	server := openRxd(t, p.B, rxd.Config{}, small, netip.AddrPortFrom(p.B.IPv4, 0))
	serveEcho(t, server)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for i, ep := range contexts {
		peer, err := ep.AV().Insert(server.LocalAddr())
		must(t, err)
		data, buf := linktest.Pattern(i, 100_000), make([]byte, 100_000)
		must(t, ep.Send(ctx, peer, data))
		n, _, err := ep.Recv(ctx, buf)
		must(t, err)
		s := ep.Stats().Link
		if !bytes.Equal(buf[:n], data) || s.RxBytes < uint64(n) || s.Extra["rx_socket_packets"] > 0 || ep.Info().Link.Name != "xdp-copy" {
			t.Errorf("context %d got a damaged echo, or not by its own XDP sockets: %+v", i, s)
		}
	}
}
