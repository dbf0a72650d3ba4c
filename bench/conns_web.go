package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"strconv"

	"github.com/valyala/fasthttp"
)

// The programs in this file run other people's libraries on a carrier.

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
	for range p.flows {
		buf := payload(p.replySize())
		p.timeTrips(func() {
			response := must(client.Get(url))
			defer response.Body.Close()
			must(io.ReadFull(response.Body, buf))
		})
	}
}

func getOverFastHTTP(p *process) {
	if p.Server {
		reply := payload(p.replySize())
		server := &fasthttp.Server{Handler: func(ctx *fasthttp.RequestCtx) { ctx.Response.SetBodyRaw(reply) }}
		p.serve(server.Serve)
		return
	}
	client := &fasthttp.HostClient{Addr: p.Peer.Addr.String(), Dial: func(addr string) (net.Conn, error) { return p.conns.Dial(background, addr) }}
	for range p.flows {
		p.timeTrips(func() {
			request, response := fasthttp.AcquireRequest(), fasthttp.AcquireResponse()
			defer fasthttp.ReleaseRequest(request)
			defer fasthttp.ReleaseResponse(response)
			request.SetRequestURI("http://bench/")
			check(client.Do(request, response))
			checkLen(len(response.Body()), p.replySize())
		})
	}
}
