package main

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/udpfab/udpfab/grpcfab"
	"github.com/udpfab/udpfab/internal/test/testca"
)

// The program in this file does what gRPC's generated code does, on grpc-go or on package grpcfab.

// echoService has a method that answers each request, and one that sends replies for ever.
func (p *process) echoService() *grpc.ServiceDesc {
	body := payload(p.replySize())
	echo := func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		p.count(1, 0)
		return wrapperspb.Bytes(body), decode(new(wrapperspb.BytesValue))
	}
	feed := func(_ any, s grpc.ServerStream) error {
		for {
			check(s.SendMsg(wrapperspb.Bytes(body)))
		}
	}
	return &grpc.ServiceDesc{
		ServiceName: "bench.Echo",
		Methods:     []grpc.MethodDesc{{MethodName: "Echo", Handler: echo}},
		Streams:     []grpc.StreamDesc{{StreamName: "Feed", Handler: feed, ServerStreams: true}},
	}
}

func (p *process) callEchoService(conn grpc.ClientConnInterface) {
	request, size := wrapperspb.Bytes(payload(p.size)), p.replySize()
	if !p.oneWay {
		for range p.flows {
			p.timeTrips(func() {
				reply := new(wrapperspb.BytesValue)
				check(conn.Invoke(background, "/bench.Echo/Echo", request, reply, grpc.StaticMethod()))
				checkLen(len(reply.Value), size)
			})
		}
		return
	}
	s := must(conn.NewStream(background, &grpc.StreamDesc{ServerStreams: true}, "/bench.Echo/Feed"))
	check(s.SendMsg(request))
	repeat(func() {
		reply := new(wrapperspb.BytesValue)
		check(s.RecvMsg(reply))
		checkLen(len(reply.Value), size)
		p.count(1, size)
	})
}

// echoGRPC uses grpc-go with its defaults. The callers share one connection, as its documentation advises.
func echoGRPC(p *process) {
	creds := insecure.NewCredentials()
	if p.certified {
		creds = credentials.NewTLS(testca.Group())
	}
	if p.Server {
		server := grpc.NewServer(grpc.Creds(creds))
		server.RegisterService(p.echoService(), nil)
		p.serve(server.Serve)
		return
	}
	conn := must(grpc.NewClient("passthrough:///"+p.Peer.Addr.String(), grpc.WithTransportCredentials(creds), grpc.WithContextDialer(p.conns.Dial)))
	p.callEchoService(conn)
}

func echoGRPCFab(p *process) {
	if !p.Server {
		client := must(grpcfab.NewClient(p.Peer.Addr.String(), p.config))
		p.watch(client.Endpoint())
		p.callEchoService(client)
		return
	}
	server, failed := grpcfab.NewServer(), make(chan error)
	server.RegisterService(p.echoService(), nil)
	go func() { failed <- server.Serve(p.config) }()
	if server.Endpoint() == nil {
		fail(<-failed)
	}
	p.watch(server.Endpoint())
}
