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
func (w *worker) runLayers(cfg rxd.Config) {
	cfg.Addr = above(w.Addrs[w.Self], connPorts).String()
	transport := must(netstream.Open(cfg))
	go echoConns(must(transport.Listen()))
	cfg.Addr = above(w.Addrs[w.Self], callPorts).String()
	node := must(rpc.Open(cfg))
	node.Handle("echo", func(_ context.Context, r *rpc.Request) ([]byte, error) { return r.Body, nil })
	for i, addr := range w.Addrs {
		if i == w.Self {
			continue
		}
		callee := must(node.Endpoint().AV().Insert(above(addr, callPorts)))
		w.repeatEcho("connections", i, func(ctx context.Context, data []byte) ([]byte, error) {
			return echoOverConn(ctx, transport, above(addr, connPorts), data)
		})
		w.repeatEcho("calls", i, func(ctx context.Context, data []byte) ([]byte, error) {
			return node.Call(ctx, callee, "echo", data, nil)
		})
	}
	cfg.Addr = netip.AddrPortFrom(w.Addrs[w.Self].Addr(), 0).String()
	job := &job{Config: coll.Config{Rank: w.Self, Size: workers, Root: above(w.Addrs[0], collPorts).String(), Endpoint: cfg}}
	w.repeatEcho("collectives", w.Self, job.echo)
}

// A job is the group of all workers, which they form anew after each failure.
type job struct {
	coll.Config
	group *coll.Group
}

func (j *job) echo(ctx context.Context, data []byte) (back []byte, err error) {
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
}

func echoConns(l net.Listener) {
	for {
		conn := must(l.Accept())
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

// repeatEcho starts a stream whose rounds each check one exchange. Whether a failure
// had a cause is the supervisor's to judge.
func (w *worker) repeatEcho(name string, number int, exchange func(context.Context, []byte) ([]byte, error)) {
	w.repeat(name, number, av.Any, func(s *stream) bool {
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
	})
}
