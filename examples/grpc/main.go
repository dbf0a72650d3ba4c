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

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/udpfab/udpfab/grpcfab"
	"github.com/udpfab/udpfab/rxd"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	addr := listener.Addr().String()

	fast, plain := grpcfab.NewServer(), grpc.NewServer()
	service := health.NewServer()
	for _, server := range []grpc.ServiceRegistrar{fast, plain} {
		healthpb.RegisterHealthServer(server, service)
	}

	var group errgroup.Group
	group.Go(func() error { return fast.Serve(rxd.Config{Addr: addr}) })
	group.Go(func() error { return plain.Serve(listener) })
	group.Go(func() error {
		defer plain.GracefulStop()
		defer fast.GracefulStop()
		return callBoth(fast.Addr().String())
	})
	return group.Wait()
}

func callBoth(target string) error {
	fast, err := grpcfab.NewClient(target, rxd.Config{Addr: "127.0.0.1:0"})
	if err != nil {
		return err
	}
	defer fast.Close()
	plain, err := grpc.NewClient(target, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer plain.Close()

	for _, conn := range []grpc.ClientConnInterface{fast, plain} {
		reply, err := healthpb.NewHealthClient(conn).Check(context.Background(), &healthpb.HealthCheckRequest{})
		if err != nil {
			return err
		}
		fmt.Printf("%T: %v\n", conn, reply.GetStatus())
	}
	return nil
}
