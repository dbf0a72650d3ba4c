// Contexts serves one address from several goroutines that share no lock, each
// on its own context of a scalable endpoint. It needs Linux.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/udpfab/udpfab/rxd"
)

const contexts = 3

func main() {
	ctx := context.Background()
	servers, err := rxd.OpenContexts(rxd.Config{Addr: "127.0.0.1:0"}, contexts)
	check(err)
	for _, ep := range servers {
		defer ep.Close()
		go serve(ctx, ep)
	}
	// Every context serves a region, whichever registered it.
	region, err := servers[0].Register(make([]byte, 8), rxd.RemoteRead|rxd.RemoteWrite)
	check(err)

	client, err := rxd.Listen("127.0.0.1:0")
	check(err)
	defer client.Close()
	server, err := client.AV().Insert(servers[0].LocalAddr())
	check(err)
	buf := make([]byte, 64)
	for i := range uint8(contexts) {
		to := server.WithContext(i) // the sender picks the context
		check(client.Send(ctx, to, []byte("hello")))
		reply, err := client.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Peer: to, Buf: buf})
		check(err)
		visits, err := client.FetchAdd(ctx, to, region.Key(), 0, 1)
		check(err)
		fmt.Printf("%s, after %d visits\n", reply.Buf, visits)
	}
}

func serve(ctx context.Context, ep *rxd.Endpoint) {
	buf, number := make([]byte, 64), ep.Info().Context
	for {
		n, from, err := ep.Recv(ctx, buf)
		if err != nil {
			return
		}
		// A send fails only if its client has gone, which is no reason to stop serving.
		_ = ep.Send(ctx, from, fmt.Appendf(buf[:n], " from context %d", number))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
