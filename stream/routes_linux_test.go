package stream

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

// A spineRig has 16 connections over four slow spines, from behind a NAT.
type spineRig struct {
	*testnet.Spines
	rig
	clients, servers []*Conn
}

func newSpineRig(t *testing.T) *spineRig {
	withProcessors(t, 2) // The connections then share one session.
	r := &spineRig{Spines: testnet.NewSpines(t, testnet.Config{Rails: 4})}
	r.LimitEach(50e6, 128<<10)
	r.Masquerade()
	r.client = openIn(t, r.A, rxd.Config{})
	r.B.Do(func() { r.ln = must(Listen(netip.AddrPortFrom(r.B.IPv4, 0).String())) })
	r.clients, r.servers = r.connectMany(t, 16, 1)
	t.Cleanup(func() {
		_ = r.ln.Close() // The test may have closed it.
		for _, s := range r.servers {
			check(t, s.Close())
		}
	})
	return r
}

// download sends to the client on all connections at once.
func (r *spineRig) download(t *testing.T) {
	data := randomBytes(1, 128<<10)
	var wg sync.WaitGroup
	for i := range r.clients {
		wg.Go(func() { transfer(t, r.servers[i], r.clients[i], data) })
	}
	wg.Wait()
	if t.Failed() {
		t.FailNow()
	}
}

// downloadUntil goes on until the client has a stripe that is up, or one that is not.
// The latter is closed after a second, which may be before a download has ended.
func (r *spineRig) downloadUntil(t *testing.T, up bool) {
	var seen atomic.Bool
	go func() {
		for ; !seen.Load() && t.Context().Err() == nil; time.Sleep(10 * time.Millisecond) {
			stats, _ := r.client.Endpoint().PeerStats(r.clients[0].Peer())
			seen.Store(len(stats.Paths) > 1 && slices.ContainsFunc(stats.Paths[1:], func(p rxd.PathStats) bool { return p.Up == up }))
		}
	}()
	eventually(t, "the client has such a stripe", func() bool {
		r.download(t)
		return seen.Load()
	})
}

func TestBusyConnectionsAreStriped(t *testing.T) {
	r := newSpineRig(t)
	r.downloadUntil(t, true)
	eventually(t, "the stripes have carried most of the bytes", func() bool {
		r.download(t)
		server := r.servers[0]
		stats, _ := server.transport.Endpoint().PeerStats(server.Peer())
		return stats.Paths[0].BytesSent < stats.BytesSent/2
	})
}

// A new port of the client leads to the successor, which answers Reset, or else to a closed port.
func TestNewFlowsEndNoDrainingSession(t *testing.T) {
	for _, test := range []struct {
		name               string
		striped, successor bool
	}{{"closed", false, false}, {"successor", false, true}, {"striped, closed", true, false}, {"striped, successor", true, true}} {
		t.Run(test.name, func(t *testing.T) {
			r := newSpineRig(t)
			if test.striped {
				r.downloadUntil(t, true)
			}
			check(t, r.ln.Close())
			if test.successor {
				var successor *Transport
				r.B.Do(func() { successor = open(t, rxd.Config{Addr: r.addr()}) })
				eventually(t, "the successor has answered Reset", func() bool {
					r.download(t)
					return successor.Endpoint().Stats().Drops["unknown_session"] > 0
				})
			} else if !test.striped {
				r.downloadUntil(t, false)
			}
			r.download(t)
			r.download(t)
		})
	}
}
