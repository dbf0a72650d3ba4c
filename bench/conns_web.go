package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"strconv"

	"github.com/valyala/fasthttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/interop/grpc_testing"
)

// The programs in this file run other people's libraries on a carrier.

type grpcEcho struct {
	grpc_testing.UnimplementedBenchmarkServiceServer
}

func (grpcEcho) UnaryCall(_ context.Context, r *grpc_testing.SimpleRequest) (*grpc_testing.SimpleResponse, error) {
	return &grpc_testing.SimpleResponse{Payload: r.GetPayload()}, nil
}

// callGRPC has all callers share one connection.
func callGRPC(p *process) {
	if p.Server {
		server := grpc.NewServer()
		grpc_testing.RegisterBenchmarkServiceServer(server, grpcEcho{})
		p.serve(server.Serve)
		return
	}
	conn := must(grpc.NewClient(p.Peer.Addr.String(), grpc.WithContextDialer(p.conns.Dial), grpc.WithTransportCredentials(insecure.NewCredentials())))
	client := grpc_testing.NewBenchmarkServiceClient(conn)
	request := &grpc_testing.SimpleRequest{Payload: &grpc_testing.Payload{Body: payload(p.size)}}
	p.timeFlows(func() {
		reply := must(client.UnaryCall(background, request))
		checkLen(len(reply.GetPayload().GetBody()), p.size)
	})
}

func getOverHTTP(p *process) {
	if p.Server {
		reply := payload(p.replySize())
		length := strconv.Itoa(len(reply))
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", length)
			_, _ = w.Write(reply) // the client checks it
		})}
		p.serve(server.Serve)
		return
	}
	client := &http.Client{Transport: &http.Transport{
		DialContext:         func(ctx context.Context, _, addr string) (net.Conn, error) { return p.conns.Dial(ctx, addr) },
		MaxIdleConnsPerHost: p.flows,
	}}
	url := "http://" + p.Peer.Addr.String()
	buffers := make(chan []byte, p.flows)
	for range p.flows {
		buffers <- payload(p.replySize())
	}
	p.timeFlows(func() {
		response := must(client.Get(url))
		defer response.Body.Close()
		buf := <-buffers
		must(io.ReadFull(response.Body, buf))
		buffers <- buf
	})
}

func getOverFastHTTP(p *process) {
	if p.Server {
		reply := payload(p.replySize())
		server := &fasthttp.Server{Handler: func(ctx *fasthttp.RequestCtx) { ctx.Response.SetBodyRaw(reply) }}
		p.serve(server.Serve)
		return
	}
	client := &fasthttp.HostClient{Addr: p.Peer.Addr.String(), Dial: func(addr string) (net.Conn, error) { return p.conns.Dial(background, addr) }}
	p.timeFlows(func() {
		request, response := fasthttp.AcquireRequest(), fasthttp.AcquireResponse()
		defer fasthttp.ReleaseRequest(request)
		defer fasthttp.ReleaseResponse(response)
		request.SetRequestURI("http://bench/")
		check(client.Do(request, response))
		checkLen(len(response.Body()), p.replySize())
	})
}
