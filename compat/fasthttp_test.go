package compat

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"sync"

	"github.com/valyala/fasthttp"

	"github.com/udpfab/udpfab/stream"
)

func serveFastHTTP(ln net.Listener, stop <-chan struct{}) error {
	var values sync.Map
	server := &fasthttp.Server{TCPKeepalive: true, Handler: func(ctx *fasthttp.RequestCtx) {
		value, found := values.Load(string(ctx.Path()))
		switch {
		case ctx.RemoteIP().IsUnspecified():
			ctx.SetStatusCode(fasthttp.StatusForbidden)
		case ctx.IsPut():
			values.Store(string(ctx.Path()), bytes.Clone(ctx.PostBody()))
		case found:
			ctx.SetBody(value.([]byte))
		}
	}}
	go func() { _ = server.Serve(ln) }()
	<-stop
	return server.Shutdown()
}

type fastStore struct{ client *fasthttp.HostClient }

func connectFastHTTP(addr string) (keeper, error) {
	dial := func(addr string) (net.Conn, error) { return stream.Dial(context.Background(), addr) }
	return fastStore{&fasthttp.HostClient{Addr: addr, Dial: dial}}, nil
}

func (s fastStore) do(method, key string, body []byte) ([]byte, error) {
	var request fasthttp.Request
	var response fasthttp.Response
	request.Header.SetMethod(method)
	request.SetRequestURI("http://store/" + key)
	request.SetBody(body)
	err := s.client.Do(&request, &response)
	if err == nil && response.StatusCode() != fasthttp.StatusOK {
		err = fmt.Errorf("status %d", response.StatusCode())
	}
	return response.Body(), err
}

func (s fastStore) put(key string, value []byte) error {
	_, err := s.do(fasthttp.MethodPut, key, value)
	return err
}

func (s fastStore) get(key string) ([]byte, error) { return s.do(fasthttp.MethodGet, key, nil) }

func (s fastStore) Close() error {
	s.client.CloseIdleConnections()
	return nil
}
