package main

import (
	"net"

	"github.com/valyala/fasthttp"
)

func (j job) serveFastHTTP(ln net.Listener) error {
	reply := payload(j.replySize())
	return fasthttp.Serve(ln, func(ctx *fasthttp.RequestCtx) { ctx.Response.SetBodyRaw(reply) })
}

func (j job) fastHTTPCall(dial dialFunc) (func() error, error) {
	client := &fasthttp.HostClient{Addr: j.Peer.Addr.String(), Dial: func(addr string) (net.Conn, error) { return dial(background, addr) }}
	return func() error {
		request, response := fasthttp.AcquireRequest(), fasthttp.AcquireResponse()
		defer fasthttp.ReleaseRequest(request)
		defer fasthttp.ReleaseResponse(response)
		request.SetRequestURI("http://bench/")
		if err := client.Do(request, response); err != nil {
			return err
		}
		return j.checkReply(len(response.Body()))
	}, nil
}
