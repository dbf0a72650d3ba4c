package main

import (
	"context"
	"fmt"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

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

// runGRPCEcho uses grpc-go with its defaults and no TLS. The callers share one
// connection, as its documentation advises.
func runGRPCEcho(j job, m *meter) error {
	if j.Server {
		return serveGRPCEcho(j, m)
	}
	dialer := net.Dialer{Control: congestionControl(j.Variant)}
	conn, err := grpc.NewClient("passthrough:///"+j.Peer.Addr.String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) { return dialer.DialContext(ctx, "tcp", addr) }))
	if err != nil {
		return err
	}
	for range j.callees() {
		request, reply := wrapperspb.Bytes(payload(j.Size)), new(wrapperspb.BytesValue)
		m.spawn(func() error {
			return m.timeTrips(func() error {
				if err := conn.Invoke(background, "/bench.Echo/Echo", request, reply); err != nil {
					return err
				}
				return checkEcho(request.Value, reply.Value)
			})
		})
	}
	m.ready(greeting{})
	select {}
}

func serveGRPCEcho(j job, m *meter) error {
	l, err := (&net.ListenConfig{Control: congestionControl(j.Variant)}).Listen(background, "tcp", j.bindAddr())
	if err != nil {
		return err
	}
	echo := func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		m.count(1, 0)
		request := new(wrapperspb.BytesValue)
		return request, decode(request)
	}
	server := grpc.NewServer()
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "bench.Echo", Methods: []grpc.MethodDesc{{MethodName: "Echo", Handler: echo}}}, nil)
	m.ready(greeting{Addr: l.Addr().(*net.TCPAddr).AddrPort()})
	return server.Serve(l)
}
