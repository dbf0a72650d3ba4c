package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/rpc"
)

// An overloaded server gets a call every callGap, ten times what two cores can do.
const (
	callWork    = time.Millisecond
	callGap     = 50 * time.Microsecond
	maxHandlers = 64
)

// stepsOfWork returns how many steps take callWork of a core.
func stepsOfWork() int {
	const sample = 100_000
	best := time.Hour
	for range 20 {
		start := time.Now()
		compute(sample)
		best = min(best, time.Since(start))
	}
	return int(sample * callWork / best)
}

// overload starts calls at a steady rate, whatever becomes of them, and counts those that succeed in time.
func (p *process) overload(call func(context.Context) error) {
	for next := time.Now(); ; next = next.Add(callGap) {
		time.Sleep(time.Until(next))
		go func() {
			start := time.Now()
			ctx, cancel := context.WithTimeout(background, p.deadline)
			defer cancel()
			switch err := call(ctx); {
			case err == nil:
				p.trip(time.Since(start), 0)
			case !errors.Is(err, rpc.ErrBusy) && !errors.Is(err, context.DeadlineExceeded):
				fail(err)
			}
		}()
	}
}

func overloadRPC(p *process) {
	node, server := p.openNode(rpc.MaxHandlers(maxHandlers))
	if p.Server {
		steps := stepsOfWork()
		node.Handle("compute", func(context.Context, *rpc.Request) ([]byte, error) {
			compute(steps)
			return nil, nil
		})
		return
	}
	go p.overload(func(ctx context.Context) error {
		_, err := node.Call(ctx, server, "compute", nil, nil)
		return err
	})
}

const refusedBit = 1 << 63

// overloadConn has one connection. A request is an id, and its reply is the id
// with refusedBit set if the handler did not run.
func overloadConn(p *process) {
	if p.Server {
		steps := stepsOfWork()
		p.serveEach(func(conn net.Conn) { computeOrRefuse(conn, steps) })
		return
	}
	conn := p.dial()
	var waiting sync.Map
	go eachID(conn, func(id uint64) {
		ran, _ := waiting.LoadAndDelete(id &^ refusedBit)
		ran.(chan bool) <- id&refusedBit == 0
	})
	var ids atomic.Uint64
	go p.overload(func(ctx context.Context) error {
		id, ran := ids.Add(1), make(chan bool, 1)
		waiting.Store(id, ran)
		writeID(conn, id)
		select {
		case ok := <-ran:
			if !ok {
				return rpc.ErrBusy
			}
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}

func computeOrRefuse(conn net.Conn, steps int) {
	handlers := make(chan struct{}, maxHandlers)
	eachID(conn, func(id uint64) {
		select {
		case handlers <- struct{}{}:
			go func() {
				compute(steps)
				<-handlers
				writeID(conn, id)
			}()
		default:
			writeID(conn, id|refusedBit)
		}
	})
}

func eachID(conn net.Conn, f func(uint64)) {
	for r, b := bufio.NewReader(conn), make([]byte, 8); ; {
		must(io.ReadFull(r, b))
		f(binary.LittleEndian.Uint64(b))
	}
}

func writeID(conn net.Conn, id uint64) { must(conn.Write(binary.LittleEndian.AppendUint64(nil, id))) }
