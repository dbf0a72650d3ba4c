// Hello sends a message from one endpoint to another, and a reply back.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/udpfab/udpfab/rxd"
)

func main() {
	ctx := context.Background()
	server, err := rxd.Listen("127.0.0.1:0")
	check(err)
	defer server.Close()
	go func() {
		buf := make([]byte, 1024)
		n, from, err := server.Recv(ctx, buf)
		check(err)
		check(server.Inject(from, append(buf[:n], ", world"...)))
	}()

	client, err := rxd.Listen("127.0.0.1:0")
	check(err)
	defer client.Close()
	to, err := client.AV().Insert(server.LocalAddr())
	check(err)
	check(client.Send(ctx, to, []byte("hello")))

	// The receive names the server, so nobody else's message can pass for the reply.
	reply, err := client.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Peer: to, Buf: make([]byte, 1024)})
	check(err)
	fmt.Printf("%s\n", reply.Buf)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
