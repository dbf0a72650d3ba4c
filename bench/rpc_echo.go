package main

import (
	"context"
	"fmt"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rpc"
)

// openNode returns our side of a job on package rpc and, at a client, the server's handle.
func openNode(j job, m *meter, options ...rpc.Option) (node *rpc.Node, server av.Addr, err error) {
	node, err = rpc.Open(j.config(), options...)
	if err != nil {
		return nil, av.Any, err
	}
	m.counters = func() metrics { return countersOf(&endpoint{Endpoint: node.Endpoint()}) }
	if !j.Server {
		server, err = node.Endpoint().AV().Insert(j.Peer.Addr)
	}
	return node, server, err
}

func checkEcho(request, reply []byte) error {
	if len(reply) != len(request) {
		return fmt.Errorf("a reply of %d bytes, want %d", len(reply), len(request))
	}
	return nil
}

func runRPCEcho(j job, m *meter) error {
	node, server, err := openNode(j, m)
	if err != nil {
		return err
	}
	if j.Server {
		node.Handle("echo", func(_ context.Context, r *rpc.Request) ([]byte, error) {
			m.count(1, 0)
			return r.Body, nil
		})
	}
	for range j.callees() {
		request, room := payload(j.Size), make([]byte, 0, j.Size)
		m.spawn(func() error {
			return m.timeTrips(func() error {
				reply, err := node.Call(background, server, "echo", request, room)
				if err != nil {
					return err
				}
				return checkEcho(request, reply)
			})
		})
	}
	m.ready(greeting{Addr: node.Endpoint().LocalAddr()})
	select {}
}
