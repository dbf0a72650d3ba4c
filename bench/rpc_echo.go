package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"
	"runtime"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rpc"
)

// openNode returns our side of a job on package rpc and, at a client, the server's handle.
func (p *process) openNode(options ...rpc.Option) (node *rpc.Node, server av.Addr) {
	node = must(rpc.Open(p.config, options...))
	p.watch(node.Endpoint())
	return node, p.serverAt(node.Endpoint())
}

// An echo makes one call. It may append the reply to room.
type echo func(request, room []byte) (reply []byte)

// openEchoNode serves calls with answer, and returns how to make one.
func (p *process) openEchoNode(answer func(request []byte) []byte) echo {
	node, server := p.openNode()
	if p.Server {
		node.Handle("echo", func(_ context.Context, r *rpc.Request) ([]byte, error) {
			p.count(1, 0)
			return answer(r.Body), nil
		})
	}
	return func(request, room []byte) []byte { return must(node.Call(background, server, "echo", request, room)) }
}

func echoBytes(p *process) {
	call := p.openEchoNode(func(request []byte) []byte { return request })
	for range p.callees() {
		request, room := payload(p.size), make([]byte, 0, p.size)
		p.timeTrips(func() { checkLen(len(call(request, room)), p.size) })
	}
}

func echoProtobuf(p *process) {
	call := p.openEchoNode(answerProtobuf)
	for range p.callees() {
		p.timeProtobuf(call)
	}
}

// answerProtobuf writes its reply over the request.
func answerProtobuf(request []byte) []byte {
	message := new(wrapperspb.BytesValue)
	check(proto.Unmarshal(request, message))
	return must(proto.MarshalOptions{}.MarshalAppend(request[:0], message))
}

func (p *process) timeProtobuf(call echo) {
	request := wrapperspb.Bytes(payload(p.size))
	var out, in []byte
	p.timeTrips(func() {
		out = must(proto.MarshalOptions{}.MarshalAppend(out[:0], request))
		in = call(out, in[:0])
		reply := new(wrapperspb.BytesValue)
		check(proto.Unmarshal(in, reply))
		checkLen(len(reply.Value), p.size)
	})
}

// A leanConn is the least that calls on TCP can cost: one connection, and an id
// and a length before each body.
type leanConn struct {
	conn net.Conn

	mu            sync.Mutex
	queued, spare []byte
	writing       bool
}

// send queues a body. If nobody is writing it does, after it has let others add theirs.
func (c *leanConn) send(id uint32, body []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queued = binary.LittleEndian.AppendUint32(c.queued, id)
	c.queued = binary.LittleEndian.AppendUint32(c.queued, uint32(len(body)))
	c.queued = append(c.queued, body...)
	if c.writing {
		return
	}
	c.writing = true
	c.mu.Unlock()
	runtime.Gosched()
	c.mu.Lock()
	for len(c.queued) > 0 {
		c.queued, c.spare = c.spare[:0], c.queued
		c.mu.Unlock()
		must(c.conn.Write(c.spare))
		c.mu.Lock()
	}
	c.writing = false
}

// receive reads each body into the room for its id, and hands it on.
func (c *leanConn) receive(room func(id uint32) []byte, take func(id uint32, body []byte)) {
	r := bufio.NewReaderSize(c.conn, streamBuffer)
	for head := make([]byte, 8); ; {
		must(io.ReadFull(r, head))
		id, size := binary.LittleEndian.Uint32(head), int(binary.LittleEndian.Uint32(head[4:]))
		body := slices.Grow(room(id), size)[:size]
		must(io.ReadFull(r, body))
		take(id, body)
	}
}

func echoLean(p *process) {
	if p.Server {
		p.serveEach(p.serveLean)
		return
	}
	// A caller's index is the id of each of its calls, which spares a table and its lock.
	c := &leanConn{conn: p.dial()}
	rooms, replies := make([][]byte, p.flows), make([]chan []byte, p.flows)
	for id := range p.flows {
		replies[id] = make(chan []byte, 1)
		p.timeProtobuf(func(request, _ []byte) []byte {
			c.send(uint32(id), request)
			return <-replies[id]
		})
	}
	go c.receive(func(id uint32) []byte { return rooms[id][:0] }, func(id uint32, body []byte) {
		rooms[id] = body
		replies[id] <- body
	})
}

func (m *meter) serveLean(conn net.Conn) {
	c := &leanConn{conn: conn}
	c.receive(func(uint32) []byte { return nil }, func(id uint32, request []byte) {
		go func() {
			m.count(1, 0)
			c.send(id, answerProtobuf(request))
		}()
	})
}
