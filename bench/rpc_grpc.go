package main

import (
	"context"
	"fmt"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/udpfab/udpfab/grpcfab"
	"github.com/udpfab/udpfab/internal/test/testca"
)

// The program in this file does what gRPC's generated code does, on grpc-go or on package grpcfab.

type bytesValue = wrapperspb.BytesValue

// echoService has a method that answers each request, and one that sends replies for ever.
func (j job) echoService(m *meter) *grpc.ServiceDesc {
	body := payload(j.replySize())
	echo := func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		m.count(1, 0)
		return wrapperspb.Bytes(body), decode(new(bytesValue))
	}
	feed := func(_ any, s grpc.ServerStream) (err error) {
		for err == nil {
			err = s.SendMsg(wrapperspb.Bytes(body))
		}
		return err
	}
	return &grpc.ServiceDesc{
		ServiceName: "bench.Echo",
		Methods:     []grpc.MethodDesc{{MethodName: "Echo", Handler: echo}},
		Streams:     []grpc.StreamDesc{{StreamName: "Feed", Handler: feed, ServerStreams: true}},
	}
}

func (j job) callEchoService(m *meter, conn grpc.ClientConnInterface) error {
	check := func(reply *bytesValue, err error) error {
		if err == nil && len(reply.Value) != j.replySize() {
			return fmt.Errorf("a reply of %d bytes, want %d", len(reply.Value), j.replySize())
		}
		return err
	}
	request := wrapperspb.Bytes(payload(j.Size))
	call := func() error {
		reply := new(bytesValue)
		return check(reply, conn.Invoke(background, "/bench.Echo/Echo", request, reply, grpc.StaticMethod()))
	}
	follow := func() error {
		s, err := conn.NewStream(background, &grpc.StreamDesc{ServerStreams: true}, "/bench.Echo/Feed")
		if err == nil {
			err = s.SendMsg(request)
		}
		for ; err == nil; m.count(1, j.replySize()) {
			reply := new(bytesValue)
			err = check(reply, s.RecvMsg(reply))
		}
		return err
	}
	for range j.callees() {
		if j.Pattern == stream {
			m.spawn(follow)
		} else {
			m.spawn(func() error { return m.timeTrips(call) })
		}
	}
	m.ready(greeting{})
	select {}
}

// runGRPCEcho uses grpc-go with its defaults. The callers share one connection, as its documentation advises.
func runGRPCEcho(j job, m *meter) error {
	creds := insecure.NewCredentials()
	if j.Certified {
		creds = credentials.NewTLS(testca.Group())
	}
	if j.Server {
		l, err := j.listenTCP(j.bindAddr())
		if err != nil {
			return err
		}
		server := grpc.NewServer(grpc.Creds(creds))
		server.RegisterService(j.echoService(m), nil)
		m.ready(greeting{Addr: l.Addr().(*net.TCPAddr).AddrPort()})
		return server.Serve(l)
	}
	conn, err := grpc.NewClient("passthrough:///"+j.Peer.Addr.String(), grpc.WithTransportCredentials(creds),
		grpc.WithContextDialer(func(_ context.Context, addr string) (net.Conn, error) { return j.dialTCP(addr) }))
	if err != nil {
		return err
	}
	return j.callEchoService(m, conn)
}

func runGRPCFab(j job, m *meter) error {
	if j.Server {
		server := grpcfab.NewServer()
		server.RegisterService(j.echoService(m), nil)
		go func() {
			if e := server.Endpoint(); e != nil {
				m.counters = func() metrics { return countersOf(&endpoint{Endpoint: e}) }
				m.ready(greeting{Addr: server.Addr()})
			}
		}()
		return server.Serve(j.config())
	}
	client, err := grpcfab.NewClient(j.Peer.Addr.String(), j.config())
	if err != nil {
		return err
	}
	m.counters = func() metrics { return countersOf(&endpoint{Endpoint: client.Endpoint()}) }
	return j.callEchoService(m, client)
}
