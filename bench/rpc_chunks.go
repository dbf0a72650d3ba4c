package main

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"time"

	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

// The program in this file is a chunk server. Half of the requests get a chunk
// and half put one. Their sizes are 4 KiB, 16 KiB and so on up to 4 MiB, all
// equally often. Only those of 4 KiB are timed.
const (
	smallestChunk = 4 << 10
	chunkSizes    = 6
	largestChunk  = smallestChunk << (2 * (chunkSizes - 1))
)

// A chunkRequest is sent as it is in memory, little-endian.
type chunkRequest struct {
	Put  bool
	Size uint32
	Key  uint64 // of the caller's region, on our side
}

func (r chunkRequest) encode() []byte { return must(binary.Append(nil, binary.LittleEndian, r)) }

var spareChunks = sync.Pool{New: func() any { return new([largestChunk]byte) }}

// A chunkStore gives both kinds of server the same memory to work on.
type chunkStore []byte

// serve calls move with the bytes to send for a get, or the room for a put.
func (s chunkStore) serve(r chunkRequest, move func([]byte) error) error {
	if !r.Put {
		return move(s[:r.Size])
	}
	room := spareChunks.Get().(*[largestChunk]byte)
	defer spareChunks.Put(room)
	return move(room[:r.Size])
}

// A chunkCaller makes a request, and returns once the chunk has moved.
type chunkCaller func(ctx context.Context, r chunkRequest, chunk []byte) error

// startChunkCallers fills all of the callers' buffers first, which takes longer than the warm-up.
func (p *process) startChunkCallers(newCaller func() chunkCaller) {
	var buffers [][]byte
	for range p.flows {
		buffers = append(buffers, payload(largestChunk))
	}
	for i, buf := range buffers {
		go p.requestChunks(rand.New(rand.NewPCG(uint64(i), 0)), buf, newCaller())
	}
}

// requestChunks makes one caller's requests, and counts those that end in time.
func (p *process) requestChunks(rng *rand.Rand, buf []byte, do chunkCaller) {
	for {
		r := chunkRequest{Put: rng.IntN(2) == 0, Size: smallestChunk << (2 * rng.IntN(chunkSizes))}
		start, ctx, cancel := time.Now(), background, func() {}
		if p.deadline > 0 {
			ctx, cancel = context.WithTimeout(ctx, p.deadline)
		}
		err := do(ctx, r, buf[:r.Size])
		took := time.Since(start)
		cancel()
		switch {
		case p.deadline > 0 && (took >= p.deadline || errors.Is(err, context.DeadlineExceeded)):
		case err != nil:
			fail(err)
		case r.Size == smallestChunk:
			p.trip(took, smallestChunk)
		default:
			p.count(1, int(r.Size))
		}
	}
}

// moveChunksByRPC registers a region for each request, which the handler reads or writes.
func moveChunksByRPC(p *process) {
	node, server := p.openNode()
	if p.Server {
		node.Handle("chunk", chunkHandler(node.Endpoint()))
		return
	}
	do := func(ctx context.Context, r chunkRequest, chunk []byte) error {
		access := rxd.RemoteWrite
		if r.Put {
			access = rxd.RemoteRead
		}
		region := must(node.Endpoint().Register(chunk, access))
		defer region.Close()
		r.Key = region.Key()
		_, err := node.Call(ctx, server, "chunk", r.encode(), nil)
		return err
	}
	p.startChunkCallers(func() chunkCaller { return do })
}

func chunkHandler(ep *rxd.Endpoint) rpc.Handler {
	store := chunkStore(payload(largestChunk))
	return func(ctx context.Context, call *rpc.Request) ([]byte, error) {
		var r chunkRequest
		must(binary.Decode(call.Body, binary.LittleEndian, &r))
		return nil, store.serve(r, func(chunk []byte) error {
			op := rxd.Op{Kind: rxd.OpWrite, Flags: rxd.Unordered, Peer: call.Peer, Key: r.Key, Buf: chunk}
			if r.Put {
				op.Kind = rxd.OpRead
			}
			_, err := ep.Do(ctx, op)
			return err
		})
	}
}

// moveChunksByTCP gives each caller a connection of its own. A put's bytes follow
// its request and are answered with one byte. A get is answered with its bytes.
func moveChunksByTCP(p *process) {
	if !p.Server {
		p.startChunkCallers(p.newTCPChunkCaller)
		return
	}
	store := chunkStore(payload(largestChunk))
	p.serveEach(func(conn net.Conn) {
		defer conn.Close()
		for store.serveOne(conn) == nil { // the caller reports a failure that it did not cause
		}
	})
}

// newTCPChunkCaller dials for its first request, and again after each that was late.
func (p *process) newTCPChunkCaller() chunkCaller {
	var conn net.Conn
	return func(ctx context.Context, r chunkRequest, chunk []byte) (err error) {
		if conn == nil {
			if conn, err = p.conns.Dial(ctx, p.Peer.Addr.String()); err != nil {
				return err
			}
		}
		deadline, _ := ctx.Deadline()
		check(conn.SetDeadline(deadline))
		out, in := net.Buffers{r.encode()}, chunk
		if r.Put {
			out, in = append(out, chunk), make([]byte, 1)
		}
		_, err = out.WriteTo(conn)
		if err == nil {
			_, err = io.ReadFull(conn, in)
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			// A reset is how TCP stops the bytes of a request that has been given up.
			err = errors.Join(err, conn.(*net.TCPConn).SetLinger(0), conn.Close())
			conn = nil
		}
		return err
	}
}

func (s chunkStore) serveOne(conn net.Conn) error {
	var r chunkRequest
	if err := binary.Read(conn, binary.LittleEndian, &r); err != nil {
		return err
	}
	return s.serve(r, func(chunk []byte) error {
		if r.Put {
			if _, err := io.ReadFull(conn, chunk); err != nil {
				return err
			}
			chunk = chunk[:1]
		}
		_, err := conn.Write(chunk)
		return err
	})
}
