// Command grpc serves one gRPC service on one port number in two ways: with package
// grpcfab on UDP, and with grpc-go on TCP for clients in other languages. It then calls both.
//
// The service is gRPC's health check, whose generated code comes with grpc-go.
package main

import (
	"context"
	"fmt"
	"log"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/udpfab/udpfab/grpcfab"
	"github.com/udpfab/udpfab/rxd"
)

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	addr := listener.Addr().String()

	fast, plain := grpcfab.NewServer(), grpc.NewServer()
	service := health.NewServer()
	for _, server := range []grpc.ServiceRegistrar{fast, plain} {
		healthpb.RegisterHealthServer(server, service)
	}
	go func() { check(fast.Serve(rxd.Config{Addr: addr})) }()
	defer fast.GracefulStop()
	go func() { check(plain.Serve(listener)) }()
	defer plain.GracefulStop()

	callBoth(fast.Addr().String())
}

func callBoth(target string) {
	fast, err := grpcfab.NewClient(target, rxd.Config{Addr: "127.0.0.1:0"})
	check(err)
	defer fast.Close()
	plain, err := grpc.NewClient(target, grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(err)
	defer plain.Close()

	for _, conn := range []grpc.ClientConnInterface{fast, plain} {
		reply, err := healthpb.NewHealthClient(conn).Check(context.Background(), &healthpb.HealthCheckRequest{})
		check(err)
		fmt.Printf("%T: %v\n", conn, reply.GetStatus())
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
