package compat

import (
	"context"
	"net"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/interop"
	"google.golang.org/grpc/interop/grpc_testing"

	"github.com/udpfab/udpfab/stream"
)

func TestGRPCInterop(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, transport *stream.Transport, ln net.Listener) {
		server := grpc.NewServer()
		grpc_testing.RegisterTestServiceServer(server, interop.NewTestServer())
		served := make(chan error, 1)
		go func() { served <- server.Serve(ln) }()

		conn, err := grpc.NewClient(ln.Addr().String(),
			grpc.WithContextDialer(transport.Dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
		check(t, err)
		runInteropCases(t, conn)

		server.GracefulStop()
		check(t, <-served)
		check(t, conn.Close())
	})
}

// runInteropCases runs grpc-go's own interop cases, but for those about cloud
// credentials and load balancing. One that fails says why and ends the process.
func runInteropCases(t *testing.T, conn *grpc.ClientConn) {
	client := grpc_testing.NewTestServiceClient(conn)
	for name, run := range map[string]func(context.Context, grpc_testing.TestServiceClient, ...grpc.CallOption){
		"empty_unary":                 interop.DoEmptyUnaryCall,
		"large_unary":                 interop.DoLargeUnaryCall,
		"client_streaming":            interop.DoClientStreaming,
		"server_streaming":            interop.DoServerStreaming,
		"ping_pong":                   interop.DoPingPong,
		"empty_stream":                interop.DoEmptyStream,
		"timeout_on_sleeping_server":  interop.DoTimeoutOnSleepingServer,
		"cancel_after_begin":          interop.DoCancelAfterBegin,
		"cancel_after_first_response": interop.DoCancelAfterFirstResponse,
		"custom_metadata":             interop.DoCustomMetadata,
		"status_code_and_message":     interop.DoStatusCodeAndMessage,
		"special_status_message":      interop.DoSpecialStatusMessage,
	} {
		t.Run(name, func(t *testing.T) { run(patient(t), client) })
	}
	t.Run("unimplemented_method", func(t *testing.T) { interop.DoUnimplementedMethod(patient(t), conn) })
	t.Run("unimplemented_service", func(t *testing.T) {
		interop.DoUnimplementedService(patient(t), grpc_testing.NewUnimplementedServiceClient(conn))
	})
}
