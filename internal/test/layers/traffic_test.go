//go:build !windows

package layers

import (
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
)

func roundTrip(c net.Conn) error {
	if _, err := c.Write(noise[:64]); err != nil {
		return err
	}
	_, err := io.ReadFull(c, make([]byte, 64))
	return err
}

func echo(c net.Conn) { _, _ = io.Copy(c, c) } // It ends with the transport.

func TestIdleConnectionsPingLessAndLess(t *testing.T) {
	withRig(t, func(r *rig) {
		var c net.Conn
		for range 10 {
			var s net.Conn
			c, s = r.connect()
			go echo(s)
		}
		// Each side may ping, and each ping has an ack.
		for _, stretch := range []struct {
			length time.Duration
			pings  int
		}{{2 * time.Second, 1}, {18 * time.Second, 2}, {10 * time.Minute, 40}} {
			if sent := r.sentDuring(func() { time.Sleep(stretch.length) }); sent < 2*stretch.pings-2 || sent > 4*stretch.pings {
				r.Errorf("%d packets in %v, want those of %d pings", sent, stretch.length, stretch.pings)
			}
		}
		r.want("a request", roundTrip(c), nil)

		t.Log("after that use, a peer that dies is noticed soon again")
		r.locked(func() { r.serverHost.sim.ICMP = true })
		time.Sleep(10 * delay)
		r.serverHost.kill(r.server.Close)
		r.takes("a read", 0, 2*time.Second, syscall.ECONNRESET, func() error { return second(c.Read(make([]byte, 1))) })
	})
}

func second[T any](_ T, err error) error { return err }

func TestSessionEndsOnceItsConnectionsHave(t *testing.T) {
	withRig(t, func(r *rig) {
		sessions := func(when string, client, server int) {
			if c, s := r.client.Endpoint().Stats().Peers, r.server.Endpoint().Stats().Peers; c != client || s != server {
				r.Errorf("%s, the client has %d sessions and the server %d, want %d and %d", when, c, s, client, server)
			}
		}
		c, s := r.connect()
		time.Sleep(time.Hour)
		sessions("with an idle connection", 1, 1)
		r.want("Close", c.Close(), nil)
		r.want("Close", s.Close(), nil)
		time.Sleep(9 * time.Second)
		sessions("soon after it", 1, 1)
		time.Sleep(12 * time.Second)
		sessions("later", 0, 0)
		if sent := r.sentDuring(func() { time.Sleep(time.Hour) }); sent > 0 {
			r.Errorf("%d packets with no session", sent)
		}
		r.connect()
	})
}

func TestLossDelaysOnlyItsOwnConnection(t *testing.T) {
	withRig(t, func(r *rig) {
		unlucky, unluckyPeer := r.connect()
		c, s := r.connect()
		go echo(s)
		const marked = "each packet that has this is lost"
		r.setHook(func(d *sim.Datagram) bool { return !strings.Contains(string(d.Data), marked) })
		must(unlucky.Write([]byte(marked)))
		time.Sleep(delay / 10)
		r.takes("a request on another connection", 2*delay, 2*delay+delay/10, nil, func() error { return roundTrip(c) })
		r.setHook(nil)
		r.want("Close", unlucky.Close(), nil)
		r.reads(unluckyPeer, []byte(marked), nil)
	})
}

func TestSmallWritePassesBulk(t *testing.T) {
	withRig(t, func(r *rig) {
		const rate, queue, size = 10e6, 16 << 10, 8 << 20
		r.setFaults(sim.Faults{Delay: delay, Limit: sim.Limit{Rate: rate, Queue: queue}})
		for range 4 {
			from, to := r.connect()
			go func() { _, _ = from.Write(noise[:size]) }()
			go func() { _, _ = io.Copy(io.Discard, to) }()
		}
		c, s := r.connect()
		go echo(s)
		// Behind one connection's window it would take 200 ms. A few meet a loss, or a full queue twice.
		const requests, queueTime = 50, queue * 8 * time.Second / rate
		r.takes("the requests", 0, requests*(2*delay+2*queueTime), nil, func() (err error) {
			for i := 0; i < requests && err == nil; i++ {
				err = roundTrip(c)
			}
			return err
		})
	})
}

func TestARequestTakesOnePacketEachWay(t *testing.T) {
	withRig(t, func(r *rig) {
		c, s := r.connect()
		go echo(s)
		const requests = 1000
		sent := r.sentDuring(func() {
			for range requests {
				r.want("a request", roundTrip(c), nil)
			}
		})
		if sent > 2*requests+requests/20 {
			r.Errorf("%d requests took %d packets", requests, sent)
		}
	})
}

func TestDialIsNotRefusedForAnEarlierProcess(t *testing.T) {
	withRig(t, func(r *rig) {
		r.locked(func() { r.serverHost.sim.ICMP = true })
		c, _ := r.connect()
		r.serverHost.kill(r.server.Close)
		must(c.Write(noise[:1]))
		time.Sleep(100 * delay) // The host has said that the port is closed.
		time.AfterFunc(10*time.Second, r.partition(r.clientHost, r.serverHost))
		r.startServer()
		r.want("a dial", second(r.dial()), nil)
	})
}

func TestPeerOfWireVersion1IsRefusedWithTheCause(t *testing.T) {
	withRig(t, func(r *rig) {
		const oldID = 77
		var refusal wire.Header
		r.setHook(func(d *sim.Datagram) bool {
			var h wire.Header
			switch err := h.Parse(d.Data); {
			case err == nil && h.Type == wire.TypeHello: // A server of version 1 answers in its own.
				answer := wire.Header{Version: 1, Type: wire.TypeRefuse, Session: h.Number, Number: uint64(wire.RefusedVersion)}
				r.sim.Inject(sim.Datagram{From: d.To, To: d.From, Data: answer.Append(nil, nil)})
			case err == nil && d.From == r.serverHost.addr():
				refusal = h
			}
			return false
		})
		r.takes("a dial", 0, 10*delay, syscall.ECONNREFUSED, func() error {
			_, err := r.dial()
			if !strings.Contains(fmt.Sprint(err), "another version") {
				r.Errorf("got %q, want it to name the version", err)
			}
			return err
		})

		hello := wire.Header{Version: 1, Type: wire.TypeHello, Number: oldID}
		r.change(func() {
			r.sim.Inject(sim.Datagram{From: r.clientHost.addr(), To: r.serverHost.addr(), Data: hello.Append(nil, new(wire.Hello).Append(nil))})
		})
		time.Sleep(10 * delay)
		r.setHook(nil)
		// It reads only its own version, and takes a Refuse of another as this refusal.
		if refusal.Type != wire.TypeRefuse || refusal.Session != oldID || wire.Refusal(refusal.Number) != wire.RefusedVersion {
			r.Errorf("a client of version 1 got %+v", refusal)
		}
	})
}
