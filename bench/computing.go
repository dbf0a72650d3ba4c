package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/rpc"
)

// The programs in this file have servers whose goroutines compute.

const (
	upload pattern = "upload" // one connection writes Size bytes at a time

	// An overloaded server gets a call every callGap, ten times what two cores can do.
	callWork    = time.Millisecond
	callGap     = 50 * time.Microsecond
	maxHandlers = 64
)

func computingCases() []benchCase {
	uploads := job{Pattern: upload, Size: 64 << 10, Computing: 4}
	overload := job{Deadline: 100 * time.Millisecond}
	return group("computing", benchCase{
		name: "upload-computing", title: "An upload to a server in which four goroutines compute", metric: gbps,
		deployment: &deployment{procs: 2}, stretch: 2,
		contenders: []contender{uploads.as("stream", "rxd-conns"), uploads.as("tcp", "tcp-conns")},
		targets:    []target{atLeast("stream", 0.5).times("tcp")},
	}, benchCase{
		name: "overload", title: "Calls that end in time, at ten times the server's capacity", metric: opsPerSecond,
		deployment: &deployment{procs: 2}, stretch: 2,
		contenders: []contender{overload.as("rpc", "rxd-overload"), overload.as("tcp", "tcp-overload")},
		targets:    []target{atLeast("rpc", 0.9).times("tcp")},
	})
}

// compute does the given number of steps, and returns a result so that it must.
func compute(steps int) (x uint64) {
	for range steps {
		x = x*6364136223846793005 + 1
	}
	return x
}

func computeForEver() {
	for {
		runtime.KeepAlive(compute(1 << 20))
	}
}

// newWork returns a function that takes callWork of a core.
func newWork() func() {
	const sample = 100_000
	best := time.Hour
	for range 20 {
		start := time.Now()
		runtime.KeepAlive(compute(sample))
		best = min(best, time.Since(start))
	}
	return func() { runtime.KeepAlive(compute(int(sample * callWork / best))) }
}

func (j job) uploadOver(m *meter, listen func() (net.Listener, error), dial dialFunc) error {
	buf := payload(j.Size)
	if !j.Server {
		conn, err := dial(background, j.Peer.Addr.String())
		m.ready(greeting{})
		for err == nil {
			_, err = conn.Write(buf)
		}
		return err
	}
	ln, err := listen()
	if err != nil {
		return err
	}
	m.ready(greeting{Addr: netip.MustParseAddrPort(ln.Addr().String())})
	conn, err := ln.Accept()
	for err == nil {
		var n int
		n, err = conn.Read(buf)
		m.count(0, n)
	}
	return err
}

var errRefused = errors.New("the server is busy")

// overload starts calls at a steady rate, whatever becomes of them, and counts those that succeed in time.
func (j job) overload(m *meter, call func(context.Context) error) error {
	m.ready(greeting{})
	for next := time.Now(); ; next = next.Add(callGap) {
		time.Sleep(time.Until(next))
		go func() {
			start := time.Now()
			ctx, cancel := context.WithTimeout(background, j.Deadline)
			defer cancel()
			switch err := call(ctx); {
			case err == nil:
				m.trip(time.Since(start))
			case !errors.Is(err, errRefused) && !errors.Is(err, rpc.ErrBusy) && !errors.Is(err, context.DeadlineExceeded):
				m.failed <- err
			}
		}()
	}
}

func runRPCOverload(j job, m *meter) error {
	node, server, err := openNode(j, m, rpc.MaxHandlers(maxHandlers))
	if err != nil {
		return err
	}
	if !j.Server {
		return j.overload(m, func(ctx context.Context) error {
			_, err := node.Call(ctx, server, "compute", nil, nil)
			return err
		})
	}
	work := newWork()
	node.Handle("compute", func(context.Context, *rpc.Request) ([]byte, error) {
		work()
		return nil, nil
	})
	m.ready(greeting{Addr: node.Endpoint().LocalAddr()})
	select {}
}

// runTCPOverload has one connection. A request is an id, and its reply is the id
// with refusedBit set if the handler did not run.
func runTCPOverload(j job, m *meter) error {
	if j.Server {
		return serveTCPOverload(j, m)
	}
	conn, err := j.dialTCP(j.Peer.Addr.String())
	if err != nil {
		return err
	}
	var waiting sync.Map
	m.spawn(func() error {
		return eachID(conn, func(id uint64) {
			if ran, ok := waiting.LoadAndDelete(id &^ refusedBit); ok {
				ran.(chan bool) <- id&refusedBit == 0
			}
		})
	})
	var ids atomic.Uint64
	return j.overload(m, func(ctx context.Context) error {
		id, ran := ids.Add(1), make(chan bool, 1)
		waiting.Store(id, ran)
		writeID(m, conn, id)
		select {
		case ok := <-ran:
			if !ok {
				return errRefused
			}
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}

const refusedBit = 1 << 63

func serveTCPOverload(j job, m *meter) error {
	work, handlers := newWork(), make(chan struct{}, maxHandlers)
	ln, err := j.listenTCP(j.bindAddr())
	if err != nil {
		return err
	}
	m.ready(greeting{Addr: ln.Addr().(*net.TCPAddr).AddrPort()})
	conn, err := ln.Accept()
	if err != nil {
		return err
	}
	return eachID(conn, func(id uint64) {
		select {
		case handlers <- struct{}{}:
			go func() {
				work()
				<-handlers
				writeID(m, conn, id)
			}()
		default:
			writeID(m, conn, id|refusedBit)
		}
	})
}

func eachID(conn net.Conn, f func(uint64)) error {
	for r, b := bufio.NewReader(conn), make([]byte, 8); ; f(binary.LittleEndian.Uint64(b)) {
		if _, err := io.ReadFull(r, b); err != nil {
			return err
		}
	}
}

func writeID(m *meter, conn net.Conn, id uint64) {
	if _, err := conn.Write(binary.LittleEndian.AppendUint64(nil, id)); err != nil {
		m.failed <- err
	}
}
