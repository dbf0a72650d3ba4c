package main

import (
	"io"
	"net"
	"slices"
)

// serveEchoes answers each request of Size bytes, on a goroutine for each connection.
func (j job) serveEchoes(ln net.Listener) error {
	reply := payload(j.replySize())
	for {
		conn, err := ln.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			// The client reports any failure.
			for request, err := payload(j.Size), error(nil); err == nil; _, err = conn.Write(reply) {
				if _, err := io.ReadFull(conn, request); err != nil {
					return
				}
			}
		}()
	}
}

// echoCall has a connection for each caller, and writes a request as a net.Buffers.
func (j job) echoCall(dial dialFunc) (func() error, error) {
	type caller struct {
		conn   net.Conn
		pieces net.Buffers
		reply  []byte
	}
	pieces := slices.Collect(slices.Chunk(payload(j.Size), j.Size/max(j.Pieces, 1)))
	idle := make(chan *caller, max(j.Flows, 1))
	for range cap(idle) {
		conn, err := dial(background, j.Peer.Addr.String())
		if err != nil {
			return nil, err
		}
		idle <- &caller{conn, slices.Clone(pieces), payload(j.replySize())}
	}
	return func() error {
		c := <-idle
		defer func() { idle <- c }()
		request := c.pieces
		copy(request, pieces) // Writing uses them up.
		if _, err := request.WriteTo(c.conn); err != nil {
			return err
		}
		_, err := io.ReadFull(c.conn, c.reply)
		return err
	}, nil
}
