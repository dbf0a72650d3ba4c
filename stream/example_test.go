package stream_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"

	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/stream"
)

// An HTTP server needs another listener, and its client another way to dial.
// This example has no output to check, as Dial binds every address of the host.
func Example() {
	ln, err := stream.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer stream.Shutdown(context.Background()) //nolint:errcheck // the example has nothing more to lose
	go func() { _ = http.Serve(ln, http.NotFoundHandler()) }()

	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) { return stream.Dial(ctx, addr) },
	}}
	response, err := client.Get("http://" + ln.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer response.Body.Close()
	fmt.Println(response.Status)
}

// A transport of your own takes any of rxd's settings.
func ExampleOpen() {
	must := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	cfg := rxd.Config{Addr: "127.0.0.1:0", Secret: []byte("thirty-two bytes, best at random")}
	server, err := stream.Open(cfg)
	must(err)
	defer server.Close()
	ln, err := server.Listen()
	must(err)

	client, err := stream.Open(cfg)
	must(err)
	conn, err := client.Dial(ctx, ln.Addr().String())
	must(err)
	_, err = io.WriteString(conn, "encrypted, and delivered before Shutdown returns")
	must(err)
	must(client.Shutdown(ctx))

	conn, err = ln.Accept()
	must(err)
	text, err := io.ReadAll(conn)
	must(err)
	fmt.Printf("%s\n", text)
	// Output: encrypted, and delivered before Shutdown returns
}
