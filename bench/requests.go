package main

import (
	"cmp"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// The program in this file is written as Go programs are: callers block, and
// the server starts a goroutine for each request.

func (j job) replySize() int { return cmp.Or(j.Reply, j.Size) }

func (j job) serves() bool { return j.Server || j.Members != nil }

// listenAddr is where the process binds.
func (j job) listenAddr() string {
	if j.Members != nil {
		return j.Members[j.Member].String()
	}
	return j.bindAddr()
}

// callees has an address for each of the process's callers.
func (j job) callees() []netip.AddrPort {
	switch {
	case j.Members != nil:
		return slices.Delete(slices.Clone(j.Members), j.Member, j.Member+1)
	case j.Server:
		return nil
	}
	return slices.Repeat([]netip.AddrPort{j.Peer.Addr}, max(j.Flows, 1))
}

// callForEver times each call, and pauses for the job's gap between two.
func (j job) callForEver(m *meter, call func() error) error {
	for {
		start := time.Now()
		if err := call(); err != nil {
			return err
		}
		m.trip(time.Since(start))
		m.bytes.Add(int64(j.Reply))
		time.Sleep(j.Gap)
	}
}

// replyBit is set in the tags of replies. The rest of a tag names the caller.
const replyBit = 1 << 63

func runRXDRequests(j job, m *meter) error {
	cfg := j.config()
	cfg.Addr = j.listenAddr()
	if j.Variant == "wildcard" {
		cfg.Addr = ""
	}
	e, err := openEndpoint(j, m, cfg)
	if err != nil {
		return err
	}
	m.counters = func() metrics { return countersOf(e) }
	if j.serves() {
		m.spawn(e.serveRequests)
	}
	for i, callee := range j.callees() {
		m.spawn(func() error { return e.makeRequests(callee, uint64(i)) })
	}
	m.ready(greeting{Addr: netip.AddrPortFrom(j.Local[0], e.LocalAddr().Port())})
	select {}
}

func (e *endpoint) serveRequests() error {
	reply := payload(e.replySize())
	recv := rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Ignore: replyBit - 1, Buf: payload(e.Size)}
	for {
		request, err := e.Do(background, recv)
		if err != nil {
			return err
		}
		peer, tag := request.Peer, request.Tag|replyBit
		go func() {
			if _, err := e.Do(background, rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: peer, Tag: tag, Buf: reply}); err != nil {
				e.m.failed <- err
			}
		}()
	}
}

func (e *endpoint) makeRequests(callee netip.AddrPort, tag uint64) error {
	peer, err := e.AV().Insert(callee)
	if err != nil {
		return err
	}
	send := rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: peer, Tag: tag, Buf: payload(e.Size)}
	recv := rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Peer: peer, Tag: tag | replyBit, Buf: payload(e.replySize())}
	return e.callForEver(e.m, func() error {
		if _, err := e.Do(background, send); err != nil {
			return err
		}
		_, err := e.Do(background, recv)
		return err
	})
}

// runTCPRequests gives each caller a connection of its own.
func runTCPRequests(j job, m *meter) error {
	var g greeting
	if j.serves() {
		l, err := j.listenTCP(j.listenAddr())
		if err != nil {
			return err
		}
		g.Addr = l.Addr().(*net.TCPAddr).AddrPort()
		m.spawn(func() error { return j.acceptRequests(m, l) })
	}
	for _, callee := range j.callees() {
		m.spawn(func() error { return j.requestOverTCP(m, callee) })
	}
	m.ready(g)
	select {}
}

func (j job) acceptRequests(m *meter, l net.Listener) error {
	reply := payload(j.replySize())
	for {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		m.spawn(func() error {
			for request := payload(j.Size); ; {
				if _, err := io.ReadFull(conn, request); err != nil {
					return err
				}
				go func() {
					if _, err := conn.Write(reply); err != nil {
						m.failed <- err
					}
				}()
			}
		})
	}
}

func (j job) requestOverTCP(m *meter, callee netip.AddrPort) error {
	conn, err := j.dialTCP(callee.String())
	for errors.Is(err, syscall.ECONNREFUSED) { // that member has not started yet
		time.Sleep(time.Millisecond)
		conn, err = j.dialTCP(callee.String())
	}
	if err != nil {
		return err
	}
	request, reply := payload(j.Size), payload(j.replySize())
	return j.callForEver(m, func() error {
		if _, err := conn.Write(request); err != nil {
			return err
		}
		_, err := io.ReadFull(conn, reply)
		return err
	})
}
