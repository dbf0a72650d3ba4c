package rpc_test

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx := context.Background()
	server, err := rpc.Open(rxd.Config{Addr: "127.0.0.1:0"})
	must(err)
	defer server.Close()
	server.Handle("upper", func(ctx context.Context, r *rpc.Request) ([]byte, error) {
		return bytes.ToUpper(r.Body), nil
	})

	client, err := rpc.Open(rxd.Config{Addr: "127.0.0.1:0"})
	must(err)
	defer client.Close()
	to, err := client.Endpoint().AV().Insert(server.Endpoint().LocalAddr())
	must(err)
	reply, err := client.Call(ctx, to, "upper", []byte("hello"), nil)
	must(err)
	fmt.Printf("%s\n", reply)
	// Output: HELLO
}
