package rxd_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/anishathalye/porcupine"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

// newLossyPair returns endpoints whose packets are small, and often late for being lost.
func newLossyPair(t *testing.T) *rxdtest.Pair {
	n := testnet.NewPair(t, testnet.Config{PerPacket: true})
	n.Loss(0.05)
	return rxdtest.Join(t, openInHost(t, n.A, rxd.Config{}), openInHost(t, n.B, rxd.Config{}))
}

// wordModel is one uint64 under operations that return its old value.
var wordModel = porcupine.Model{
	Init: func() any { return uint64(0) },
	Step: func(state, input, output any) (bool, any) {
		word, op := state.(uint64), input.(rxd.Op)
		switch {
		case op.AtomicOp == rxd.AtomicSum:
			word += op.Operand
		case op.AtomicOp == rxd.AtomicWrite, op.AtomicOp == rxd.AtomicSwapEq && word == op.Compare:
			word = op.Operand
		}
		return output == state, word
	},
}

func TestAtomicsAreLinearizableOnARoughNetwork(t *testing.T) {
	const endpoints, workers, each = 3, 9, 60
	n := testnet.NewPair(t, testnet.Config{Middle: true, PerPacket: true, StaticNeighbours: true})
	n.Shape(testnet.Shape{Duplicate: 0.2, Reorder: 0.2})
	loss := n.Loss(0.2)
	var contexts []*rxd.Endpoint
	n.B.Do(func() { contexts = rxdtest.OpenContexts(t, rxd.Config{Addr: n.B.IPv4.String() + ":0"}, 2) })
	region, err := contexts[0].Register(make([]byte, 8), rxd.RemoteRead|rxd.RemoteWrite)
	rxdtest.Must(t, err)
	var clients []*rxdtest.Side
	for i := range endpoints {
		clients = append(clients, rxdtest.Join(t, openInHost(t, n.A, rxd.Config{}), contexts[i%2]).A)
	}

	var clock atomic.Int64
	history := make([]porcupine.Operation, workers*each)
	concurrently(t, workers, func(w int) error {
		s, rng, seen := clients[w%endpoints], rand.New(rand.NewPCG(uint64(w), 0)), uint64(0)
		for i := range each {
			op := []rxd.Op{
				{Kind: rxd.OpFetch, AtomicOp: rxd.AtomicSum, Operand: rng.Uint64()},
				{Kind: rxd.OpFetch, AtomicOp: rxd.AtomicWrite, Operand: rng.Uint64()},
				{Kind: rxd.OpFetch, AtomicOp: rxd.AtomicRead},
				{Kind: rxd.OpCompare, AtomicOp: rxd.AtomicSwapEq, Operand: rng.Uint64(), Compare: seen},
			}[rng.IntN(4)]
			op.Peer, op.Key, op.Datatype = s.Peer, region.Key(), rxd.Uint64
			call := clock.Add(1)
			e, err := s.Do(s.Ctx, op)
			if err != nil {
				return err
			}
			history[w*each+i] = porcupine.Operation{ClientId: w, Input: op, Call: call, Output: e.Data, Return: clock.Add(1)}
			_, next := wordModel.Step(e.Data, op, e.Data)
			seen = next.(uint64)
		}
		return nil
	})
	if !porcupine.CheckOperations(wordModel, history) {
		t.Fatal("the history is not linearizable")
	}
	history[len(history)/2].Output = uint64(1)
	if porcupine.CheckOperations(wordModel, history) {
		t.Fatal("the model accepts a wrong result")
	}
	if twice := contexts[0].Stats().Drops["duplicate"]; twice == 0 || loss.Hits() == 0 {
		t.Errorf("%d packets came twice, and %d were lost", twice, loss.Hits())
	}
}

// alignedWords returns n words, and the same memory as bytes.
func alignedWords(n int) ([]atomic.Uint64, []byte) {
	words := make([]atomic.Uint64, n)
	return words, unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), 8*n)
}

// The target's application only watches the flag, with sync/atomic, and then
// reads the bytes with no lock. The race detector checks that this is allowed.
func TestFlagNeverPrecedesItsWrite(t *testing.T) {
	const size = 200_000
	p := newLossyPair(t)
	flag, flagBytes := alignedWords(1)
	flagKey := p.B.Expose(flagBytes, rxd.RemoteWrite).Key()
	for round := range uint64(8) {
		mem, data := make([]byte, size), rxdtest.Pattern(int(round), size)
		p.A.Start(
			rxd.Op{Kind: rxd.OpWrite, Key: p.B.Expose(mem, rxd.RemoteWrite).Key(), Buf: data},
			rxd.Op{Kind: rxd.OpAtomic, Key: flagKey, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64, Operand: 1},
		)
		for flag[0].Load() == round {
			rxdtest.Must(t, p.B.Ctx.Err())
			time.Sleep(10 * time.Microsecond)
		}
		rxdtest.Same(t, mem, data)
	}
}

func TestAtomicsHoldAcrossContextsAndSyncAtomic(t *testing.T) {
	const contexts, each = 3, 300
	servers := openScalable(t, rxd.Config{}, contexts)
	words, mem := alignedWords(2)
	region, err := servers[1].Register(mem, rxd.RemoteRead|rxd.RemoteWrite)
	rxdtest.Must(t, err)
	var counted cq.Counter
	region.SetCounter(&counted, rxd.RemoteWrite)
	var clients []*rxdtest.Side
	for _, server := range servers {
		clients = append(clients, rxdtest.Join(t, rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort}), server).A)
	}

	var local uint64
	concurrently(t, contexts+1, func(i int) (err error) {
		if i == contexts {
			for ; counted.Value() < 2*contexts*each && clients[0].Ctx.Err() == nil; local++ {
				words[0].Add(1)
			}
			return nil
		}
		s := clients[i]
		for n := 0; n < each && err == nil; n++ {
			_, err = s.FetchAdd(s.Ctx, s.Peer, region.Key(), 0, 1)
			// A 16-bit element has only the region's lock to keep it whole.
			_, narrow := s.Do(s.Ctx, rxd.Op{
				Kind: rxd.OpAtomic, Peer: s.Peer, Key: region.Key(), Offset: 8, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint16, Operand: 1,
			})
			err = errors.Join(err, narrow)
		}
		return err
	})
	if wide, narrow := words[0].Load()-local, binary.NativeEndian.Uint16(mem[8:]); wide != contexts*each || narrow != contexts*each {
		t.Errorf("%d adds counted %d and %d", contexts*each, wide, narrow)
	}
}

func TestRegionDoSeesSmallAccessesWhole(t *testing.T) {
	const size, rounds = 4096, 300
	p := newLossyPair(t)
	r := p.B.Expose(make([]byte, size), rxd.RemoteRead|rxd.RemoteWrite)
	torn := func(b []byte) bool { return slices.Min(b) != slices.Max(b) }
	var done atomic.Bool
	concurrently(t, 2, func(side int) (err error) {
		for side == 1 && !done.Load() && err == nil {
			r.Do(func(mem []byte) {
				if torn(mem) {
					err = errors.New("Region.Do saw half a write")
				}
				for i := range mem {
					mem[i]++
				}
			})
			time.Sleep(time.Microsecond)
		}
		defer done.Store(true)
		for i := 0; side == 0 && i < rounds && err == nil; i++ {
			op := rxd.Op{Kind: rxd.OpWrite + rxd.Kind(i%2), Peer: p.A.Peer, Key: r.Key(), Buf: slices.Repeat([]byte{byte(i)}, size)}
			_, err = p.A.Do(p.A.Ctx, op)
			if torn(op.Buf) {
				err = fmt.Errorf("read %d saw half of a Region.Do", i)
			}
		}
		return err
	})
}

func TestRegionClosesUnderAnAccess(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{})
	const size = 8 << 20
	for _, kind := range []rxd.Kind{rxd.OpWrite, rxd.OpRead} {
		mem, buf := make([]byte, size), make([]byte, size)
		buf[0] = 1
		r := p.B.Expose(mem, rxd.RemoteRead|rxd.RemoteWrite)
		moved := func() uint64 { s := p.B.Stats(); return s.BytesSent + s.BytesReceived }
		before := moved()
		var err error
		concurrently(t, 2, func(side int) error {
			for side == 0 && err == nil {
				_, err = p.A.Do(p.A.Ctx, rxd.Op{Kind: kind, Peer: p.A.Peer, Key: r.Key(), Buf: buf})
			}
			if side == 1 {
				for moved() < before+size/8 && p.B.Ctx.Err() == nil {
					p.B.RxCQ().Read(nil)
				}
				defer clear(mem)
				return r.Close()
			}
			return nil
		})
		wantErrorSaying(t, err, rxd.ErrAccess)
		p.A.Sync()
		rxdtest.Same(t, mem, make([]byte, size))
	}
}

func TestCancelRacesWithArrival(t *testing.T) {
	const messages = 60
	p := newLossyPair(t)
	message := func(i uint64) []byte { return rxdtest.Pattern(int(i), []int{8, 5000, 70_000}[i%3]) }
	ctx, stop := context.WithCancel(p.B.Ctx)
	var cancels int
	canceller := inBackground(func() error {
		for ; ctx.Err() == nil; time.Sleep(100 * time.Microsecond) {
			cancels += p.B.Cancel(1)
		}
		return nil
	})
	defer stop()

	canceled := 0
	for i := range uint64(messages) {
		p.A.Start(rxd.Op{Kind: rxd.OpSend, Buf: message(i)})
		for buf := make([]byte, 70_000); ; canceled++ {
			p.B.Start(rxd.Op{Kind: rxd.OpRecv, ID: 1, Buf: buf})
			if e := p.B.Next(1); !errors.Is(e.Err, rxd.ErrCanceled) {
				rxdtest.Must(t, e.Err)
				rxdtest.Same(t, e.Buf, message(i))
				break
			}
			clear(buf)
		}
		p.A.Want(0, nil)
	}
	stop()
	rxdtest.Must(t, canceller())
	p.B.WantNoEntry()
	if cancels != canceled || canceled == 0 {
		t.Errorf("Cancel found %d operations, and %d ended as cancelled", cancels, canceled)
	}
	p.B.Fail(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Peek}, rxd.ErrNoMessage)
}
