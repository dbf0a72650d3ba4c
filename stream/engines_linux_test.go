package stream

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

// withProcessors has the transports that the test opens behave as on a larger host.
func withProcessors(t *testing.T, n int) {
	before := runtime.GOMAXPROCS(n)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
}

func countEngines(conns []*Conn) int {
	engines := make(map[session.Engine]bool)
	for _, c := range conns {
		engines[c.engine] = true
	}
	return len(engines)
}

// connectMany returns n connections. It goes on dialling while they are on fewer engines than
// wanted, because a dial does not wait long for a session, and a busy machine may be slower.
func (r *rig) connectMany(t *testing.T, n, wantEngines int) (clients, servers []*Conn) {
	eventually(t, "the connections are spread", func() bool {
		c, s := r.connect(t)
		clients, servers = append(clients, c), append(servers, s)
		return len(clients) >= n && countEngines(servers) >= wantEngines || len(clients) == 400
	})
	return clients, servers
}

func TestABusyClientSpreadsAndNobodySees(t *testing.T) {
	ca := testca.New("ours")
	for name, cfg := range map[string]rxd.Config{
		"plain": {}, "secret": {Secret: randomBytes(1, rxd.SecretLen)}, "certificates": {TLS: ca.Config("127.0.0.1")},
	} {
		t.Run(name, func(t *testing.T) {
			testnet.CheckDescriptors(t)
			defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
			withProcessors(t, 9)
			var events atomic.Int32
			client := open(t, cfg)
			cfg.OnPeer = func(rxd.PeerEvent) { events.Add(1) }
			r := rigOf(client, open(t, cfg))
			clients, servers := r.connectMany(t, 32, 4)
			if c, s := countEngines(clients), countEngines(servers); c < 4 || s < 4 || s > 8 {
				t.Fatalf("the client uses %d engines and the server %d, want 4 to 8", c, s)
			}
			var wg sync.WaitGroup
			for i := range 32 {
				wg.Go(func() { transfer(t, clients[i], servers[i], randomBytes(byte(i), 100_000)) })
			}
			wg.Wait()

			ep, last := r.server.Endpoint(), len(servers)-1
			peer := servers[0].Peer()
			if peers := slices.Collect(ep.Peers()); len(peers) != 1 || peers[0] != peer || servers[last].Peer() != peer || events.Load() > 1 {
				t.Errorf("the server knows the peers %v from %d events, and a later connection's is %d; want only %d", peers, events.Load(), servers[last].Peer(), peer)
			}
			if s, _ := ep.PeerStats(peer); ep.Stats().Peers != 1 || ep.Stats().BytesReceived < 3_200_000 || s.BytesReceived < 3_200_000 {
				t.Errorf("the statistics leave something out: %+v, %+v", ep.Stats(), s)
			}
			region := must(ep.RegisterFor(servers[last].Peer(), []byte("memory"), rxd.RemoteRead))
			must(client.Endpoint().Do(patient(t), rxd.Op{Kind: rxd.OpRead, Peer: clients[5].Peer(), Key: region.Key(), Buf: make([]byte, 6)}))

			check(t, ep.Disconnect(peer))
			for _, s := range servers {
				if err := readError(s); !errors.Is(err, rxd.ErrUnreachable) {
					t.Fatalf("after Disconnect a connection gave %v", err)
				}
			}
			check(t, errors.Join(r.server.Shutdown(patient(t)), client.Close()))
		})
	}
}

func TestManyClientsSpreadAndAFewDoNot(t *testing.T) {
	withProcessors(t, 9)
	server := open(t, rxd.Config{MaxPeers: 32})
	ln := must(server.Listen())
	var servers []*Conn
	for i := range 32 {
		client := open(t, rxd.Config{})
		c, s := (&rig{client, server, ln}).connect(t)
		servers = append(servers, s)
		if i == 1 && countEngines(servers) != 1 {
			t.Error("two clients have an engine each")
		}
		transfer(t, s, c, randomBytes(1, 10_000))
		region := must(client.Endpoint().Register([]byte("memory"), rxd.RemoteRead))
		must(server.Endpoint().Do(patient(t), rxd.Op{Kind: rxd.OpRead, Peer: s.Peer(), Key: region.Key(), Buf: make([]byte, 6)}))
	}
	if n := countEngines(servers); n < 4 {
		t.Errorf("32 clients are on %d engines", n)
	}
	if err := tryDial(patient(t), open(t, rxd.Config{}), ln.Addr().String()); err == nil {
		t.Error("MaxPeers does not hold across the engines")
	}
	if err := second(Listen(ln.Addr().String())); err == nil {
		t.Error("a second server shares the port")
	}
}

func TestOtherPortsThatAreRefusedDoNoHarm(t *testing.T) {
	withProcessors(t, 9)
	client := open(t, rxd.Config{})
	own := client.Endpoint().LocalAddr()
	r := rigOf(client, open(t, rxd.Config{Accept: func(from netip.AddrPort) bool { return from == own }}))
	clients, servers := r.connectMany(t, 32, 1)
	for i := range clients {
		transfer(t, clients[i], servers[i], []byte("hello"))
	}
}

func TestANewListenerTakesOverWhileTheOldDrains(t *testing.T) {
	for name, processors := range map[string]int{"one engine": 2, "shards": 9} {
		t.Run(name, func(t *testing.T) {
			withProcessors(t, processors)
			client := open(t, rxd.Config{})
			ln := must(Listen("127.0.0.1:0"))
			addr := ln.Addr().String()
			var clients, servers []*Conn
			for range 3 {
				c, s := (&rig{client: client, ln: ln}).connectMany(t, 12, 1)
				clients, servers = append(clients, c...), append(servers, s...)
				check(t, ln.Close())
				// A transport of its own stands for the new process.
				successor := open(t, rxd.Config{Addr: addr})
				c[0], s[0] = rigOf(client, successor).connect(t)
				transfer(t, c[0], s[0], []byte("new"))
				check(t, successor.Close())
				ln = must(Listen(addr))
			}
			check(t, ln.Close())
			for i := range clients {
				transfer(t, servers[i], clients[i], randomBytes(1, 50_000))
				check(t, servers[i].Close())
				if err := readError(clients[i]); !errors.Is(err, io.EOF) {
					t.Fatalf("a drained connection ended with %v", err)
				}
			}
			eventually(t, "the port is free", func() bool {
				socket, err := net.ListenPacket("udp", addr)
				return err == nil && socket.Close() == nil
			})
		})
	}
}

func TestTotalsKeepWhatAnEarlierListenerCarried(t *testing.T) {
	const size = 100_000
	server := open(t, rxd.Config{})
	for round := range uint64(4) {
		ln := must(server.Listen())
		if got := server.Endpoint().Stats().BytesReceived; got < round*size {
			t.Fatalf("after %d transfers of %d bytes, BytesReceived is %d", round, size, got)
		}
		c, s := (&rig{open(t, rxd.Config{}), server, ln}).connect(t)
		transfer(t, c, s, randomBytes(1, size))
		check(t, server.Endpoint().Disconnect(s.Peer()))
		check(t, ln.Close())
	}
}
