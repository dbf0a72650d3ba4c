package main

import (
	"cmp"
	"context"
	"io"
	"net"
	"net/netip"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/coll"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
	netstream "github.com/udpfab/udpfab/stream"
)

// Packages stream, rpc and coll each own an endpoint, so many ports above the worker's.
const connPorts, callPorts, collPorts = 100, 200, 300

func above(a netip.AddrPort, ports uint16) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr(), a.Port()+ports)
}

// runLayers echoes over connections and calls, and starts a stream of each to the other workers.
func (w *worker) runLayers(cfg rxd.Config) error {
	cfg.Addr = above(w.Addrs[w.Self], connPorts).String()
	transport, err := netstream.Open(cfg)
	if err != nil {
		return err
	}
	listener, err := transport.Listen()
	if err != nil {
		return err
	}
	go w.echoConns(listener)
	cfg.Addr = above(w.Addrs[w.Self], callPorts).String()
	node, err := rpc.Open(cfg)
	if err != nil {
		return err
	}
	node.Handle("echo", func(_ context.Context, r *rpc.Request) ([]byte, error) { return r.Body, nil })
	for i, addr := range w.Addrs {
		if i == w.Self {
			continue
		}
		callee, err := node.Endpoint().AV().Insert(above(addr, callPorts))
		if err != nil {
			return err
		}
		w.repeat("connections", i, av.Any, func(s *stream) bool {
			return s.echo(func(ctx context.Context, data []byte) ([]byte, error) {
				return echoOverConn(ctx, transport, above(addr, connPorts), data)
			})
		})
		w.repeat("calls", i, av.Any, func(s *stream) bool {
			return s.echo(func(ctx context.Context, data []byte) ([]byte, error) {
				return node.Call(ctx, callee, "echo", data, nil)
			})
		})
	}
	cfg.Addr = netip.AddrPortFrom(w.Addrs[w.Self].Addr(), 0).String()
	job := &job{Config: coll.Config{Rank: w.Self, Size: workers, Root: above(w.Addrs[0], collPorts).String(), Endpoint: cfg}}
	w.repeat("collectives", w.Self, av.Any, job.round)
	return nil
}

// A job is the group of all workers, which they form anew after each failure.
type job struct {
	coll.Config
	group *coll.Group
}

func (j *job) round(s *stream) bool {
	return s.echo(func(ctx context.Context, data []byte) (back []byte, err error) {
		if j.group == nil {
			if j.group, err = coll.Join(ctx, j.Config); err != nil {
				return nil, err
			}
		}
		// Each worker's data has a place of its own in the sum.
		room := []int{len(data)}
		err = coll.AllReduce(ctx, j.group, coll.Max, room)
		sum := make([]byte, workers*room[0])
		back = sum[j.Rank*room[0]:][:len(data)]
		copy(back, data)
		if err = cmp.Or(err, coll.AllReduce(ctx, j.group, coll.Sum, sum)); err != nil {
			j.group.Close()
			j.group = nil
		}
		return back, err
	})
}

func (w *worker) echoConns(l net.Listener) {
	for {
		conn, err := l.Accept()
		if err != nil {
			w.fatalf("%v", err)
		}
		go func() {
			defer conn.Close()
			if data, err := io.ReadAll(conn); err == nil {
				_, _ = conn.Write(data) // The other side reports a failure.
			}
		}()
	}
}

func echoOverConn(ctx context.Context, t *netstream.Transport, to netip.AddrPort, data []byte) ([]byte, error) {
	conn, err := t.Dial(ctx, to.String())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	deadline, _ := ctx.Deadline()
	_ = conn.SetDeadline(deadline) // If the connection has failed, Write says so.
	if _, err := conn.Write(data); err != nil {
		return nil, err
	}
	if err := conn.(*netstream.Conn).CloseWrite(); err != nil {
		return nil, err
	}
	return io.ReadAll(conn)
}

// echo checks one exchange, and reports whether it succeeded. Whether a failure
// had a cause is the supervisor's to judge.
func (s *stream) echo(exchange func(context.Context, []byte) ([]byte, error)) bool {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	data := cut(s.rng.Uint64(), s.size(maxSize))
	back, err := exchange(ctx, data)
	switch {
	case ctx.Err() != nil:
		s.fatalf("an exchange has not ended in %v: %v", patience, err)
	case err != nil:
		s.countFailure(err)
	default:
		s.count(report{Operations: 1})
		s.wantSame("an echo", back, data)
	}
	return err == nil
}
