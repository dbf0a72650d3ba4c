// Package grpcfab runs gRPC's generated code on package rpc, with no HTTP/2.
//
// A [Server] takes the place of a grpc.Server, and a [Client] that of a
// grpc.ClientConn. Services, interceptors, stats handlers, call options, metadata
// and status errors are grpc-go's own. Both ends must use this package; for other
// clients, register the same service on a grpc.Server too.
//
// docs/grpc.md has the options, and what differs from grpc-go.
package grpcfab
