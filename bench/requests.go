package main

import (
	"errors"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// The programs in this file are written as Go programs are: callers block.

// replyBit is set in the tags of replies. The rest of a tag names the caller.
const replyBit = 1 << 63

// requestOverRXD has a server that starts a goroutine for each request.
func requestOverRXD(p *process) {
	e := p.open()
	if p.Server {
		reply := payload(p.replySize())
		recv := rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Ignore: replyBit - 1, Buf: payload(p.size)}
		repeat(func() {
			request := must(e.Do(background, recv))
			peer, tag := request.Peer, request.Tag|replyBit
			go func() {
				must(e.Do(background, rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: peer, Tag: tag, Buf: reply}))
			}()
		})
	}
	for i, callee := range e.callees() {
		peer, tag := must(e.AV().Insert(callee)), uint64(i)
		send := rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: peer, Tag: tag, Buf: payload(e.size)}
		recv := rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Peer: peer, Tag: tag | replyBit, Buf: payload(e.replySize())}
		e.timeTrips(func() {
			must(e.Do(background, send))
			must(e.Do(background, recv))
		})
	}
}

// requestOverConns is the same with a connection for each caller.
func requestOverConns(p *process) {
	if p.Server {
		reply := payload(p.replySize())
		p.serveEach(func(conn net.Conn) {
			for request := payload(p.size); ; {
				must(io.ReadFull(conn, request))
				go func() { must(conn.Write(reply)) }()
			}
		})
	}
	for _, callee := range p.callees() {
		go func() {
			conn, err := p.conns.Dial(background, callee.String())
			for errors.Is(err, syscall.ECONNREFUSED) { // that member has not started yet
				time.Sleep(time.Millisecond)
				conn, err = p.conns.Dial(background, callee.String())
			}
			check(err)
			request, reply := payload(p.size), payload(p.replySize())
			p.timeTrips(func() { exchange(conn, request, reply) })
		}()
	}
}
