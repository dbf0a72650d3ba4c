// Grpchello serves and calls gRPC's health service over package stream. Only the
// marked lines differ from the same program on TCP.
package main

import (
	"context"
	"fmt"
	"log"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/udpfab/udpfab/stream"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	ln, err := stream.Listen("127.0.0.1:0") // was net.Listen
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(ln) }() // it returns when the server is stopped

	conn, err := grpc.NewClient(ln.Addr().String(),
		grpc.WithContextDialer(stream.Dial), // new
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	reply, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{})
	if err != nil {
		return err
	}
	fmt.Println("the server is", reply.GetStatus())

	if err := conn.Close(); err != nil {
		return err
	}
	server.GracefulStop()
	return stream.Shutdown(ctx) // new: it delivers the last bytes before the process exits
}
