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

	"github.com/udpfab/udpfab/rpc"
)

// The program in this file makes calls with protobuf, on package rpc or on lean TCP. That is the least
// that calls on TCP can cost: one connection, and an id and a length before each body.

// answerProtobuf writes its reply over the request.
func answerProtobuf(m *meter, request []byte) ([]byte, error) {
	m.count(1, 0)
	message := new(bytesValue)
	if err := proto.Unmarshal(request, message); err != nil {
		return nil, err
	}
	return proto.MarshalOptions{}.MarshalAppend(request[:0], message)
}

// callProtobuf calls for ever. The exchange appends the reply to its second argument.
func (j job) callProtobuf(m *meter, exchange func(request, room []byte) ([]byte, error)) error {
	request := wrapperspb.Bytes(payload(j.Size))
	var out, in []byte
	return m.timeTrips(func() (err error) {
		if out, err = (proto.MarshalOptions{}).MarshalAppend(out[:0], request); err != nil {
			return err
		}
		if in, err = exchange(out, in[:0]); err != nil {
			return err
		}
		reply := new(bytesValue)
		if err := proto.Unmarshal(in, reply); err != nil {
			return err
		}
		return checkEcho(request.Value, reply.Value)
	})
}

func runRPCProtobuf(j job, m *meter) error {
	node, server, err := openNode(j, m)
	if err != nil {
		return err
	}
	if j.Server {
		node.Handle("echo", func(_ context.Context, r *rpc.Request) ([]byte, error) { return answerProtobuf(m, r.Body) })
	}
	for range j.callees() {
		m.spawn(func() error {
			return j.callProtobuf(m, func(request, room []byte) ([]byte, error) {
				return node.Call(background, server, "echo", request, room)
			})
		})
	}
	m.ready(greeting{Addr: node.Endpoint().LocalAddr()})
	select {}
}

// A leanConn carries bodies, each after its id and its length.
type leanConn struct {
	conn net.Conn

	mu            sync.Mutex
	queued, spare []byte
	writing       bool
}

// send queues a body. If nobody is writing it does, after it has let others add theirs.
func (c *leanConn) send(id uint32, body []byte) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queued = binary.LittleEndian.AppendUint32(c.queued, id)
	c.queued = binary.LittleEndian.AppendUint32(c.queued, uint32(len(body)))
	c.queued = append(c.queued, body...)
	if c.writing {
		return nil
	}
	c.writing = true
	c.mu.Unlock()
	runtime.Gosched()
	c.mu.Lock()
	for len(c.queued) > 0 && err == nil {
		c.queued, c.spare = c.spare[:0], c.queued
		c.mu.Unlock()
		_, err = c.conn.Write(c.spare)
		c.mu.Lock()
	}
	c.writing = false
	return err
}

// receive reads each body into the room for its id, and hands it on.
func (c *leanConn) receive(room func(id uint32) []byte, take func(id uint32, body []byte)) error {
	r := bufio.NewReaderSize(c.conn, 64<<10)
	for head := make([]byte, 8); ; {
		if _, err := io.ReadFull(r, head); err != nil {
			return err
		}
		id, size := binary.LittleEndian.Uint32(head), int(binary.LittleEndian.Uint32(head[4:]))
		body := slices.Grow(room(id), size)[:size]
		if _, err := io.ReadFull(r, body); err != nil {
			return err
		}
		take(id, body)
	}
}

func runLeanTCP(j job, m *meter) error {
	if j.Server {
		return serveLeanTCP(j, m)
	}
	conn, err := j.dialTCP(j.Peer.Addr.String())
	if err != nil {
		return err
	}
	// A caller's index is the id of each of its calls, which spares a table and its lock.
	c, callers := &leanConn{conn: conn}, len(j.callees())
	rooms, replies := make([][]byte, callers), make([]chan []byte, callers)
	for id := range callers {
		replies[id] = make(chan []byte, 1)
		m.spawn(func() error {
			return j.callProtobuf(m, func(request, _ []byte) ([]byte, error) {
				if err := c.send(uint32(id), request); err != nil {
					return nil, err
				}
				return <-replies[id], nil
			})
		})
	}
	m.ready(greeting{})
	return c.receive(func(id uint32) []byte { return rooms[id][:0] }, func(id uint32, body []byte) {
		rooms[id] = body
		replies[id] <- body
	})
}

func serveLeanTCP(j job, m *meter) error {
	l, err := j.listenTCP(j.bindAddr())
	if err != nil {
		return err
	}
	m.ready(greeting{Addr: l.Addr().(*net.TCPAddr).AddrPort()})
	conn, err := l.Accept()
	if err != nil {
		return err
	}
	c := &leanConn{conn: conn}
	return c.receive(func(uint32) []byte { return nil }, func(id uint32, request []byte) {
		go func() {
			reply, err := answerProtobuf(m, request)
			if err == nil {
				err = c.send(id, reply)
			}
			if err != nil {
				m.failed <- err
			}
		}()
	})
}
