package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strconv"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/interop/grpc_testing"

	"github.com/udpfab/udpfab/rxd"
	rxdstream "github.com/udpfab/udpfab/stream"
)

// The programs in this file know only net.Conn and net.Listener. They are the
// same for package stream and for TCP.

const (
	grpcCalls    pattern = "grpc"     // Flows callers on one connection
	httpRequests pattern = "http"     // Flows connections
	fastRequests pattern = "fasthttp" // the same
	echoes       pattern = "echo"     // the same, with no protocol
)

func connCases() []benchCase {
	versusTCP := func(name, title, metric string, j job, goal target) benchCase {
		ours, theirs := j.by("stream"), j.by("tcp")
		ours.job.Transport, theirs.job.Transport = "rxd-conns", "tcp-conns"
		return benchCase{
			name: name, title: title, metric: metric, deployment: &deployment{},
			contenders: []contender{ours, theirs}, targets: []target{goal.times("tcp")},
		}
	}
	oneCaller := job{Pattern: grpcCalls, Size: small}
	loss := versusTCP("grpc-loss1", "gRPC, one caller, 1% loss each way", p99, oneCaller, atMost("stream", 0.02))
	loss.network, loss.stretch = lossy(1), 4
	return group("stream",
		versusTCP("echo", "A 64 B echo, one caller", opsPerSecond, job{Pattern: echoes, Size: small}, atLeast("stream", 1.3)),
		versusTCP("echo-64", "A 64 B echo, 64 connections", opsPerSecond, job{Pattern: echoes, Size: small, Flows: 64}, atLeast("stream", 2.5)),
		versusTCP("buffers", "A net.Buffers of 256 pieces of 512 B, then a reply", opsPerSecond,
			job{Pattern: echoes, Size: 256 * 512, Pieces: 256, Reply: small}, atLeast("stream", 0.5)),
		versusTCP("grpc", "gRPC, one caller", p50, oneCaller, atMost("stream", 0.9)),
		versusTCP("grpc-64", "gRPC, 64 callers", opsPerSecond, job{Pattern: grpcCalls, Size: small, Flows: 64}, atLeast("stream", 1.1)),
		versusTCP("http-64", "net/http, 64 connections", opsPerSecond, job{Pattern: httpRequests, Size: small, Flows: 64}, atLeast("stream", 1.3)),
		versusTCP("http-large", "net/http, 8 connections, 1 MiB replies", opsPerSecond,
			job{Pattern: httpRequests, Reply: large, Flows: 8}, atLeast("stream", 0.55)),
		versusTCP("fasthttp-64", "fasthttp, 64 connections", opsPerSecond, job{Pattern: fastRequests, Size: small, Flows: 64}, atLeast("stream", 2.9)),
		loss,
	)
}

type dialFunc func(ctx context.Context, addr string) (net.Conn, error)

// runStreamConns opens a transport as stream.Listen and stream.Dial do, with the
// default settings, so that its counters can be reported.
func runStreamConns(j job, m *meter) error {
	var cfg rxd.Config
	if j.Server {
		cfg.Addr = j.bindAddr()
	}
	t, err := rxdstream.Open(cfg)
	if err != nil {
		return err
	}
	m.counters = func() metrics { return countersOf(&endpoint{Endpoint: t.Endpoint()}) }
	return j.runOverConns(m, t.Listen, t.Dial)
}

func runTCPConns(j job, m *meter) error {
	control := congestionControl(j.Variant)
	listen := func() (net.Listener, error) {
		return (&net.ListenConfig{Control: control}).Listen(background, "tcp", j.bindAddr())
	}
	return j.runOverConns(m, listen, func(ctx context.Context, addr string) (net.Conn, error) {
		return (&net.Dialer{Control: control}).DialContext(ctx, "tcp", addr)
	})
}

func (j job) runOverConns(m *meter, listen func() (net.Listener, error), dial dialFunc) error {
	if j.Pattern == upload {
		return j.uploadOver(m, listen, dial)
	}
	serve, newCall := j.serveHTTP, j.httpCall
	switch j.Pattern {
	case grpcCalls:
		serve, newCall = j.serveGRPC, j.grpcCall
	case fastRequests:
		serve, newCall = j.serveFastHTTP, j.fastHTTPCall
	case echoes:
		serve, newCall = j.serveEchoes, j.echoCall
	}
	if j.Server {
		ln, err := listen()
		if err != nil {
			return err
		}
		m.ready(greeting{Addr: netip.MustParseAddrPort(ln.Addr().String())})
		return serve(ln)
	}
	call, err := newCall(dial)
	if err != nil {
		return err
	}
	for range max(j.Flows, 1) {
		m.spawn(func() error { return j.callForEver(m, call) })
	}
	m.ready(greeting{})
	select {}
}

type grpcEcho struct {
	grpc_testing.UnimplementedBenchmarkServiceServer
}

func (grpcEcho) UnaryCall(_ context.Context, r *grpc_testing.SimpleRequest) (*grpc_testing.SimpleResponse, error) {
	return &grpc_testing.SimpleResponse{Payload: r.GetPayload()}, nil
}

func (j job) serveGRPC(ln net.Listener) error {
	server := grpc.NewServer()
	grpc_testing.RegisterBenchmarkServiceServer(server, grpcEcho{})
	return server.Serve(ln)
}

func (j job) grpcCall(dial dialFunc) (func() error, error) {
	conn, err := grpc.NewClient(j.Peer.Addr.String(), grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	client := grpc_testing.NewBenchmarkServiceClient(conn)
	request := &grpc_testing.SimpleRequest{Payload: &grpc_testing.Payload{Body: payload(j.Size)}}
	return func() error {
		reply, err := client.UnaryCall(background, request)
		if err != nil {
			return err
		}
		return j.checkReply(len(reply.GetPayload().GetBody()))
	}, err
}

func (j job) checkReply(size int) error {
	if size != j.replySize() {
		return fmt.Errorf("a reply has %d bytes instead of %d", size, j.replySize())
	}
	return nil
}

func (j job) serveHTTP(ln net.Listener) error {
	reply := payload(j.replySize())
	length := strconv.Itoa(len(reply))
	return http.Serve(ln, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", length)
		_, _ = w.Write(reply) // the client checks it
	}))
}

func (j job) httpCall(dial dialFunc) (func() error, error) {
	client := &http.Client{Transport: &http.Transport{
		DialContext:         func(ctx context.Context, _, addr string) (net.Conn, error) { return dial(ctx, addr) },
		MaxIdleConnsPerHost: j.Flows,
	}}
	url := "http://" + j.Peer.Addr.String()
	buffers := make(chan []byte, j.Flows)
	for range j.Flows {
		buffers <- payload(j.replySize())
	}
	return func() error {
		response, err := client.Get(url)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		buf := <-buffers
		defer func() { buffers <- buf }()
		_, err = io.ReadFull(response.Body, buf)
		return err
	}, nil
}
