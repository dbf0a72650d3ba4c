//go:build !windows

package layers

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/stream"
)

// A rig is a client and a server that listens, with the default settings.
type rig struct {
	*network
	clientHost, serverHost *host
	client, server         *stream.Transport
	ln                     net.Listener
}

// delay is that of a rig's path, each way.
const delay = time.Millisecond

func withRig(t *testing.T, f func(*rig)) {
	simulate(t, 1, func(n *network) {
		n.setFaults(sim.Faults{Delay: delay})
		r := &rig{network: n, clientHost: n.newHost(), serverHost: n.newHost()}
		r.client = r.open(r.clientHost)
		r.startServer()
		f(r)
	})
}

func (r *rig) open(h *host) *stream.Transport {
	t := must(stream.Open(rxd.Config{Addr: h.addr().String(), Driver: h}))
	r.Cleanup(func() { _ = t.Close() }) // It may have been closed.
	return t
}

func (r *rig) startServer() {
	r.server = r.open(r.serverHost)
	r.ln = must(r.server.Listen())
}

func (r *rig) dial() (net.Conn, error) {
	return r.client.Dial(r.Context(), r.serverHost.addr().String())
}

// connect returns both ends of a connection that has come to rest.
func (r *rig) connect() (client, server *stream.Conn) {
	c, s := must(r.dial()), must(r.ln.Accept())
	time.Sleep(100 * delay)
	return c.(*stream.Conn), s.(*stream.Conn)
}

// want checks that err matches target, which may be nil.
func (r *rig) want(what string, err, target error) {
	r.Helper()
	if !errors.Is(err, target) {
		r.Errorf("%s: got %v, want %v", what, err, target)
	}
}

// takes checks f's error, and for how long it runs on the bubble's clock.
func (r *rig) takes(what string, least, most time.Duration, target error, f func() error) {
	r.Helper()
	start := time.Now()
	r.want(what, f(), target)
	if took := time.Since(start); took < least || took > most {
		r.Errorf("%s took %v, want %v to %v", what, took, least, most)
	}
}

// reads checks all that c gives, and the error after that; nil stands for io.EOF.
func (r *rig) reads(c net.Conn, want []byte, target error) {
	r.Helper()
	got, err := io.ReadAll(c)
	r.want("read", err, target)
	if !bytes.Equal(got, want) {
		r.Errorf("read %d bytes, which are not the %d written", len(got), len(want))
	}
}

func TestCloseWaitsOnlyForWhatIsOwed(t *testing.T) {
	withRig(t, func(r *rig) {
		c, s := r.connect()
		must(c.Write(noise[:1000]))
		r.takes("Close with bytes on their way", 2*delay, 3*delay, nil, c.Close)
		r.clientHost.kill(r.client.Close)
		r.takes("Close with nothing owed to a dead peer", 0, 0, nil, func() error {
			r.reads(s, noise[:1000], nil)
			return s.Close()
		})
	})
}

func TestCloseGivesUpOnASilentPeerAndDeliveryGoesOn(t *testing.T) {
	withRig(t, func(r *rig) {
		c, s := r.connect()
		r.serverHost.pause(time.Minute)
		must(c.Write(noise[:100_000]))
		r.takes("Close", 2*time.Second, 2100*time.Millisecond, syscall.ETIMEDOUT, c.Close)
		r.takes("Shutdown", 58*time.Second-100*delay, 59*time.Second, nil, func() error { return r.client.Shutdown(r.Context()) })
		r.reads(s, noise[:100_000], nil)
	})
}

func TestCloseWaitsForASlowPath(t *testing.T) {
	withRig(t, func(r *rig) {
		r.setFaults(sim.Faults{Delay: delay, Limit: sim.Limit{Rate: 200e3, Queue: 10 << 10}})
		c, s := r.connect()
		must(c.Write(noise[:200_000]))
		r.takes("Close", 8*time.Second, 20*time.Second, nil, c.Close)
		r.clientHost.kill(r.client.Close)
		r.reads(s, noise[:200_000], nil)
	})
}

func TestSetLinger(t *testing.T) {
	for _, c := range []struct {
		linger            int
		least, most       time.Duration
		closeErr, readErr error
		arrives           int
	}{
		{0, 0, 0, nil, syscall.ECONNRESET, 0},
		{5, 5 * time.Second, 5 * time.Second, syscall.ETIMEDOUT, nil, 1000},
		{60, 10 * time.Second, 30 * time.Second, nil, nil, 1000},
		{-1, 2 * time.Second, 2100 * time.Millisecond, syscall.ETIMEDOUT, nil, 1000},
	} {
		t.Run(fmt.Sprint(c.linger), func(t *testing.T) {
			withRig(t, func(r *rig) {
				client, server := r.connect()
				time.AfterFunc(10*time.Second, r.partition(r.clientHost, r.serverHost))
				must(client.Write(noise[:1000]))
				r.want("SetLinger", errors.Join(client.SetLinger(1), client.SetLinger(c.linger)), nil)
				r.takes("Close", c.least, c.most, c.closeErr, client.Close)
				r.reads(server, noise[:c.arrives], c.readErr)
			})
		})
	}
}

func TestTLSClosesCleanlyOnBothSides(t *testing.T) {
	for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
		withRig(t, func(r *rig) {
			cfg := testca.New("root").Config("server.test")
			cfg.ServerName, cfg.MinVersion, cfg.MaxVersion = "server.test", version, version
			c, s := r.connect()
			client, server := tls.Client(c, cfg), tls.Server(s, cfg)
			closed := make(chan error)
			go func() {
				must(server.Write(noise[:1000]))
				closed <- server.Close()
			}()
			r.reads(client, noise[:1000], nil)
			r.want("the first Close", <-closed, nil)
			r.want("the second Close", client.Close(), nil)
			r.want("Shutdown", errors.Join(r.client.Shutdown(r.Context()), r.server.Shutdown(r.Context())), nil)
		})
	}
}

// net/http closes a connection from two goroutines, and the program exits after either.
func TestSecondCloseAlsoWaitsForDelivery(t *testing.T) {
	withRig(t, func(r *rig) {
		client, server := r.connect()
		must(server.Write(noise[:200_000]))
		first := make(chan error, 1)
		go func() { first <- server.Close() }()
		time.Sleep(time.Microsecond)
		r.want("the second Close", server.Close(), net.ErrClosed)
		r.serverHost.kill(r.server.Close)
		r.want("the first Close", <-first, nil)
		r.reads(client, noise[:200_000], nil)
	})
}

func TestShutdownNamesEarlierLossesAndNoOthers(t *testing.T) {
	withRig(t, func(r *rig) {
		lost, refuser := r.connect()
		whole, reader := r.connect()
		r.want("the peer's Close", refuser.Close(), nil)
		must(lost.Write(noise[:123]))

		t.Log("bytes that cross where both programs close are reported by Close alone")
		crossed, other := r.connect()
		r.want("the peer's Close", other.Close(), nil)
		must(crossed.Write(noise[:17]))
		r.want("Close", crossed.Close(), syscall.EPIPE)
		must(whole.Write(noise[:1000]))
		time.Sleep(time.Hour)

		t.Log("a peer that dies when it holds every byte has lost none")
		must(io.ReadFull(reader, make([]byte, 1000)))
		r.serverHost.kill(r.server.Close)
		r.takes("Shutdown", 0, 3*time.Second, syscall.EPIPE, func() error {
			err := r.client.Shutdown(r.Context())
			if text := fmt.Sprint(err); !strings.Contains(text, lost.LocalAddr().String()+"->") ||
				!strings.Contains(text, "123 bytes") || strings.Contains(text, "\n") {
				r.Errorf("got %q, want only the 123 bytes of %v", text, lost.LocalAddr())
			}
			return err
		})
	})
}

// The reader has nothing more to send, so the first of its packets to get through may be its goodbye.
func TestNoLossIsReportedWhenThePeerReadsAllAndShutsDown(t *testing.T) {
	withRig(t, func(r *rig) {
		c, s := r.connect()
		r.want("CloseWrite", s.CloseWrite(), nil)
		time.Sleep(10 * delay)
		muteUntil := time.Now().Add(5 * delay)
		r.setHook(func(d *sim.Datagram) bool {
			return d.From.Addr() != r.serverHost.sim.Addr() || time.Now().After(muteUntil)
		})
		must(c.Write(noise[:1000]))
		r.want("CloseWrite", c.CloseWrite(), nil)
		left := make(chan error)
		go func() {
			r.reads(s, noise[:1000], nil)
			time.Sleep(2 * delay) // The ack has left.
			left <- errors.Join(s.Close(), r.server.Shutdown(context.Background()))
		}()
		time.Sleep(2 * delay)
		r.clientHost.pause(time.Second) // It resends nothing that would draw another ack.
		r.want("Close", c.Close(), nil)
		r.want("the peer's Shutdown", <-left, nil)
	})
}

func TestConnectionOutlastsAMinuteOfSilence(t *testing.T) {
	for name, silence := range map[string]func(*rig){
		"writer paused": func(r *rig) { r.clientHost.pause(time.Minute) },
		"reader paused": func(r *rig) { r.serverHost.pause(time.Minute) },
		"outage":        func(r *rig) { time.AfterFunc(time.Minute, r.partition(r.clientHost, r.serverHost)) },
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				c, s := r.connect()
				time.AfterFunc(3*delay, func() { silence(r) })
				closed := make(chan error)
				go func() {
					_, err := c.Write(noise[:2<<20])
					closed <- errors.Join(err, c.Close())
				}()
				r.takes("the transfer", time.Minute, 80*time.Second, nil, func() error {
					r.reads(s, noise[:2<<20], nil)
					return <-closed
				})
			})
		})
	}
}

// A pause of either process says nothing of how long the next answer will take.
func TestAPauseDelaysNothingThatFollows(t *testing.T) {
	exchange := func(c, s net.Conn) error {
		must(c.Write(noise[:1000]))
		_, err := io.ReadFull(s, make([]byte, 1000))
		return err
	}
	for name, then := range map[string]func(r *rig, c, s net.Conn){
		"loss": func(r *rig, c, s net.Conn) {
			time.AfterFunc(2*delay, r.partition(r.clientHost, r.serverHost))
			r.takes("a write that is lost once", 0, 200*time.Millisecond, nil, func() error { return exchange(c, s) })
		},
		"death": func(r *rig, c, _ net.Conn) {
			r.locked(func() { r.serverHost.sim.ICMP = true })
			r.serverHost.kill(r.server.Close)
			must(c.Write(noise[:1000]))
			r.takes("a read from a dead peer", 0, time.Second, syscall.ECONNRESET, func() error {
				_, err := c.Read(make([]byte, 1))
				return err
			})
		},
		"silence": func(r *rig, c, _ net.Conn) {
			defer r.partition(r.clientHost, r.serverHost)()
			must(c.Write(noise[:1000]))
			r.takes("Close", 2*time.Second, 2200*time.Millisecond, syscall.ETIMEDOUT, c.Close)
		},
	} {
		for _, paused := range []string{"client", "server"} {
			t.Run(name+"/"+paused, func(t *testing.T) {
				withRig(t, func(r *rig) {
					c, s := r.connect()
					h := map[string]*host{"client": r.clientHost, "server": r.serverHost}[paused]
					time.AfterFunc(delay/2, func() { h.pause(time.Minute) })
					r.want("a write before the pause", exchange(c, s), nil)
					time.Sleep(time.Minute - r.elapsed() + 200*delay)
					r.want("a write after the pause", exchange(c, s), nil)
					time.Sleep(10 * delay)
					then(r, c, s)
				})
			})
		}
	}
}
