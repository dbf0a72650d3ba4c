//go:build !windows

package layers

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/stream"
	"github.com/udpfab/udpfab/udpx"
)

const (
	spineRate = 100e6
	// settleTime is enough to add stripes and to move them apart.
	settleTime = 300 * time.Millisecond
	// lapseTime is enough for stripes to go, and their ports after them.
	lapseTime = 7 * time.Second
)

// A fabric has clients on one leaf and servers on another.
type fabric struct {
	*network
	*sim.Fabric
}

func withFabric(t *testing.T, name string, seed uint64, spines int, f func(fabric)) {
	t.Run(name, func(t *testing.T) {
		simulate(t, seed, func(n *network) {
			fab := fabric{network: n}
			n.locked(func() {
				fab.Fabric = n.sim.NewFabric(sim.Topology{
					Leaves: 2, Spines: spines, Delay: 10 * time.Microsecond,
					Edge: sim.Limit{Rate: 10e9, Queue: 1 << 20}, Core: sim.Limit{Rate: spineRate},
				})
			})
			f(fab)
		})
	})
}

// place gives cfg a new host on a leaf.
func (f fabric) place(leaf int, cfg rxd.Config) (*host, rxd.Config) {
	h := f.newHost()
	f.locked(func() { f.Attach(h.sim, leaf) })
	cfg.Addr, cfg.Driver = h.addr().String(), h
	return h, cfg
}

func (f fabric) transport(leaf int, cfg rxd.Config) (*host, *stream.Transport) {
	h, cfg := f.place(leaf, cfg)
	t := must(stream.Open(cfg))
	f.Cleanup(func() { _ = t.Close() }) // It cannot fail here.
	return h, t
}

// A crowd is the connections of one client with one server.
type crowd struct {
	fabric
	clientHost, serverHost *host
	client, server         *stream.Transport
	writers, readers       []net.Conn
	received               atomic.Int64
}

func (f fabric) newCrowd(conns int, upload bool, client, server rxd.Config) *crowd {
	c := &crowd{fabric: f}
	c.clientHost, c.client = f.transport(0, client)
	c.serverHost, c.server = f.transport(1, server)
	f.locked(func() { c.clientHost.sim.BehindNAT = true })
	ln := must(c.server.Listen())
	for range conns {
		c.readers = append(c.readers, must(c.client.Dial(f.Context(), c.serverHost.addr().String())))
		c.writers = append(c.writers, must(ln.Accept()))
	}
	if upload {
		c.readers, c.writers = c.writers, c.readers
	}
	return c
}

// keepBusy has goroutines repeat some work. Its result waits for them to stop.
func (f fabric) keepBusy(goroutines int, work func(i int) error) (stop func()) {
	var stopped atomic.Bool
	var wg sync.WaitGroup
	for i := range goroutines {
		wg.Go(func() {
			for !stopped.Load() {
				if err := work(i); err != nil {
					f.Errorf("goroutine %d: %v", i, err)
					return
				}
			}
		})
	}
	return func() {
		stopped.Store(true)
		wg.Wait()
	}
}

// load sends on the first so many connections, and checks what arrives.
func (c *crowd) load(conns int) (stop func()) {
	const size = 64 << 10
	buffers := make([][size]byte, conns)
	return c.keepBusy(conns, func(i int) error {
		data := noise[i:][:size]
		if _, err := c.writers[i].Write(data); err != nil {
			return err
		}
		for len(data) > 0 {
			n, err := c.readers[i].Read(buffers[i][:])
			if err != nil {
				return err
			}
			if !bytes.HasPrefix(data, buffers[i][:n]) {
				return errors.New("the bytes are not those written")
			}
			c.received.Add(int64(n))
			data = data[n:]
		}
		return nil
	})
}

// spinesFilled returns the rate at which a count of bytes grows, in spines.
func spinesFilled(received *atomic.Int64) float64 {
	time.Sleep(settleTime)
	before := received.Load()
	time.Sleep(settleTime)
	return float64(received.Load()-before) * 8 / settleTime.Seconds() / spineRate
}

func (c *crowd) wantPaths(when string, want int) {
	c.Helper()
	for side, t := range map[string]*stream.Transport{"client": c.client, "server": c.server} {
		var stats rxd.PeerStats
		for peer := range t.Endpoint().Peers() {
			stats, _ = t.Endpoint().PeerStats(peer)
		}
		if len(stats.Paths) != want {
			c.Errorf("%s, the %s has %d paths, want %d", when, side, len(stats.Paths), want)
		}
	}
}

func (c *crowd) wantNoStripes(when string) {
	c.Helper()
	c.wantPaths(when, 1)
	c.locked(func() {
		if ports := c.clientHost.sim.SparePorts() + c.serverHost.sim.SparePorts(); ports > 0 {
			c.Errorf("%s, %d spare ports are open", when, ports)
		}
	})
}

var sealed = rxd.Config{Secret: bytes.Repeat([]byte{7}, rxd.SecretLen)}

func TestBusyConnectionsTakeEverySpineAndGiveItBack(t *testing.T) {
	skipBulkUnderRace(t)
	for seed, upload := range []bool{false, true, false, true} {
		withFabric(t, fmt.Sprint("upload=", upload), uint64(seed), 4, func(f fabric) {
			cfg := []rxd.Config{{}, sealed}[seed/2]
			c := f.newCrowd(16, upload, cfg, cfg)
			type direction struct {
				sender netip.Addr
				path   uint8
			}
			next := make(map[direction]uint64)
			f.setHook(func(d *sim.Datagram) bool {
				if h := headerOf(d); h.Type == wire.TypeData {
					key := direction{d.From.Addr(), h.Path}
					if h.Number < next[key] {
						f.Errorf("%+v repeats the number %d, and so a nonce", key, h.Number)
					}
					next[key] = h.Number + 1
				}
				return true
			})
			for range 2 {
				stop := c.load(16)
				filled := spinesFilled(&c.received)
				if filled < 3.3 {
					f.Errorf("the connections fill %.2f spines of 4", filled)
				}
				stop()
				time.Sleep(lapseTime)
				c.wantNoStripes("after the load")
			}
		})
	}
}

func headerOf(d *sim.Datagram) (h wire.Header) {
	_ = h.Parse(d.Data) // Only endpoints send here.
	return h
}

func TestCallsTakeEverySpine(t *testing.T) {
	skipBulkUnderRace(t)
	const size = 256 << 10
	withFabric(t, "replies", 1, 4, func(f fabric) {
		_, clientConfig := f.place(0, rxd.Config{})
		serverHost, serverConfig := f.place(1, rxd.Config{})
		client, server := must(rpc.Open(clientConfig)), must(rpc.Open(serverConfig))
		defer client.Close()
		defer server.Close()
		server.Handle("get", func(context.Context, *rpc.Request) ([]byte, error) { return noise[:size], nil })
		to := must(client.Endpoint().AV().Insert(serverHost.addr()))
		var received atomic.Int64
		defer f.keepBusy(16, func(int) error {
			reply, err := client.Call(f.Context(), to, "get", nil, nil)
			received.Add(int64(len(reply)))
			return err
		})()
		if filled := spinesFilled(&received); filled < 3.3 {
			f.Errorf("the calls fill %.2f spines of 4", filled)
		}
	})
}

func TestFlowsAreNoMoreThanBusyConnections(t *testing.T) {
	skipBulkUnderRace(t)
	for name, test := range map[string]struct {
		busy, want     int
		client, server rxd.Config
	}{
		"one is busy":         {busy: 1, want: 1},
		"three are busy":      {busy: 3, want: 3},
		"the client says one": {busy: 16, want: 1, client: rxd.Config{Paths: 1}},
		"the server says one": {busy: 16, want: 1, server: rxd.Config{Paths: 1}},
		"the server says two": {busy: 16, want: 2, server: rxd.Config{Paths: 2}},
	} {
		for _, upload := range []bool{false, true} {
			withFabric(t, name, 1, 4, func(f fabric) {
				c := f.newCrowd(16, upload, test.client, test.server)
				defer c.load(test.busy)()
				time.Sleep(settleTime)
				c.wantPaths("under load", test.want)
			})
		}
	}
}

func TestNoStripesUnlessTheNetworkIsTheLimit(t *testing.T) {
	skipBulkUnderRace(t)
	withFabric(t, "the program is", 1, 4, func(f fabric) {
		c := f.newCrowd(16, true, rxd.Config{}, rxd.Config{})
		defer f.keepBusy(16, func(i int) error {
			time.Sleep(5 * time.Millisecond)
			must(c.writers[i].Write(noise[:1000]))
			return second(io.ReadFull(c.readers[i], make([]byte, 1000)))
		})()
		time.Sleep(settleTime)
		c.wantNoStripes("under a light load")
	})
}

// The others each have one connection, and so one flow. On a short path even equal flows get
// from half to twice their share, by who reached the queue first. So ours takes each place in turn.
func TestShareOfOneBottleneck(t *testing.T) {
	skipBulkUnderRace(t)
	const others = 2
	const least, spread = 0.5, 1.2
	for _, delay := range []time.Duration{0, 5 * time.Millisecond} {
		for _, conns := range []int{2, 4, 16} {
			var ours, all int64
			for place := range others + 1 {
				withFabric(t, fmt.Sprint(delay, "/", conns, "/", place), 1, 1, func(f fabric) {
					f.setFaults(sim.Faults{Delay: delay})
					var crowds []*crowd
					for _, n := range slices.Insert(slices.Repeat([]int{1}, others), place, conns) {
						crowds = append(crowds, f.newCrowd(n, true, rxd.Config{}, rxd.Config{}))
					}
					for _, c := range crowds {
						synctest.Wait() // Go's scheduler must not decide the order.
						defer c.load(len(c.writers))()
					}
					time.Sleep(time.Second + 1200*delay)
					ours += crowds[place].received.Load()
					for _, c := range crowds {
						all += c.received.Load()
					}
				})
			}
			flows := others * float64(ours) / float64(all-ours)
			t.Logf("at a delay of %v, %d connections take as much as %.2f flows", delay, conns, flows)
			if flows > spread*float64(conns) || flows < least {
				t.Errorf("that is outside %.2f to %.2f", least, spread*float64(conns))
			}
		}
	}
}

// divert has fate decide on the datagrams of the client's flows but its first. It returns their count.
func (c *crowd) divert(fate func(*sim.Datagram) (keep bool)) *atomic.Int64 {
	var diverted atomic.Int64
	var first netip.AddrPort
	c.setHook(func(d *sim.Datagram) bool {
		switch from := d.From.Addr(); {
		case from == c.clientHost.sim.Addr() && (d.From == first || headerOf(d).Path == 0 && !first.IsValid()):
			first = d.From
		case from == c.clientHost.sim.Addr():
			diverted.Add(1)
			return fate(d)
		default:
			d.From = c.serverHost.addr() // All backends answer from the balancer's address.
		}
		return true
	})
	return &diverted
}

// middleboxes return what becomes of a flow that does not reach the server.
var middleboxes = map[string]func(fabric) func(*sim.Datagram) bool{
	"a balancer": func(f fabric) func(*sim.Datagram) bool {
		backend, _ := f.transport(1, sealed)
		return func(d *sim.Datagram) bool {
			d.To = backend.addr()
			return true
		}
	},
	"a firewall that drops": func(fabric) func(*sim.Datagram) bool {
		return func(*sim.Datagram) bool { return false }
	},
	"a firewall that rejects": func(f fabric) func(*sim.Datagram) bool {
		return func(d *sim.Datagram) bool {
			f.sim.Complain(*d, udpx.ICMPError{Kind: udpx.PortClosed, From: d.To.Addr()})
			return false
		}
	},
}

func TestStripesThatNeverAnswerCostLittle(t *testing.T) {
	for name, middlebox := range middleboxes {
		for _, upload := range []bool{false, true} {
			withFabric(t, name, 1, 4, func(f fabric) {
				c := f.newCrowd(16, upload, sealed, sealed)
				diverted := c.divert(middlebox(f))
				defer c.load(16)()
				if filled := spinesFilled(&c.received); filled < 0.85 {
					f.Errorf("the connections fill %.2f of their one spine", filled)
				}
				time.Sleep(time.Second)
				tried := diverted.Load()
				time.Sleep(time.Second)
				if all := diverted.Load(); tried == 0 || tried > 120 || all > tried {
					f.Errorf("%d packets were tried, and %d more later", tried, all-tried)
				}
				c.wantNoStripes("after the trial")
			})
		}
	}
}

// A balancer may send a flow elsewhere when its backends change.
func TestStripesThatStopAnsweringEndNothing(t *testing.T) {
	for name, middlebox := range middleboxes {
		for _, upload := range []bool{false, true} {
			withFabric(t, name, 1, 4, func(f fabric) {
				c := f.newCrowd(16, upload, sealed, sealed)
				stop := c.load(16)
				time.Sleep(settleTime)
				c.wantPaths("at first", wire.MaxPaths)
				c.divert(middlebox(f))
				c.serverHost.pause(50 * time.Millisecond) // So none of its packets contradicts a Reset.
				if filled := spinesFilled(&c.received); filled < 0.85 {
					f.Errorf("the connections fill %.2f of their one spine", filled)
				}
				stop()
				time.Sleep(lapseTime)
				c.wantNoStripes("later")
			})
		}
	}
}

func TestServerThatMissesTheEndOfStripesAsks(t *testing.T) {
	withFabric(t, "download", 1, 4, func(f fabric) {
		c := f.newCrowd(16, false, rxd.Config{}, rxd.Config{})
		stop := c.load(16)
		time.Sleep(settleTime)
		stop()
		time.Sleep(4 * time.Second)
		heal := f.partition(c.clientHost, c.serverHost)
		time.Sleep(3 * time.Second)
		heal()
		stop = c.load(1)
		time.Sleep(2 * time.Second)
		stop()
		c.wantPaths("after a download on one connection", 1)
	})
}

func skipBulkUnderRace(t *testing.T) {
	if raceDetector {
		t.Skip("the race detector makes simulated bulk transfers slow, and the other tests of stripes run the same code")
	}
}
