package rxd_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

func Example() {
	ctx := context.Background()
	server, err := rxd.Listen("127.0.0.1:0")
	must(err)
	defer server.Close()
	client, err := rxd.Listen("127.0.0.1:0")
	must(err)
	defer client.Close()

	// There is nothing to connect: name the peer and send.
	to, err := client.AV().Insert(server.LocalAddr())
	must(err)
	must(client.Send(ctx, to, []byte("hello")))

	buf := make([]byte, 1024)
	n, from, err := server.Recv(ctx, buf)
	must(err)
	must(server.Send(ctx, from, append(buf[:n], ", world"...)))

	// A receive that names its peer takes nobody else's message.
	reply, err := client.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Peer: to, Buf: buf})
	must(err)
	fmt.Printf("%s\n", reply.Buf)
	// Output: hello, world
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// examplePair returns two endpoints, and the client's handle for the server.
func examplePair() (client, server *rxd.Endpoint, to av.Addr) {
	client, err := rxd.Listen("127.0.0.1:0")
	must(err)
	server, err = rxd.Listen("127.0.0.1:0")
	must(err)
	to, err = client.AV().Insert(server.LocalAddr())
	must(err)
	return client, server, to
}

// Post starts many operations at once, and a queue reports their ends.
func ExampleEndpoint_Post() {
	client, server, to := examplePair()
	defer client.Close()
	defer server.Close()

	_, err := server.Post(
		rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, 64), ID: 1},
		rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, 4), ID: 2},
	)
	must(err)
	_, err = client.Post(
		rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: []byte("one packet")},
		rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: []byte("for both")},
	)
	must(err)

	entries := make([]cq.Entry, 16)
	for left := 2; left > 0; {
		n, err := server.RxCQ().Wait(context.Background(), entries)
		must(err)
		for _, e := range entries[:n] {
			fmt.Printf("%d: %q, %v\n", e.ID, e.Buf, e.Err)
		}
		left -= n
	}
	// Output:
	// 1: "one packet", <nil>
	// 2: "for ", message truncated: the message has 8 bytes, and the buffer 4
}

// A tagged receive picks its message, and with Alloc it needs no buffer.
func ExampleEndpoint_Do() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	client, server, to := examplePair()
	defer client.Close()
	defer server.Close()

	for tag, text := range []string{"zero", "one", "two"} {
		_, err := client.Do(ctx, rxd.Op{Kind: rxd.OpSend, Peer: to, Flags: rxd.Tagged, Tag: uint64(tag), Buf: []byte(text)})
		must(err)
	}
	entry, err := server.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Alloc, Tag: 2})
	must(err)
	fmt.Printf("%s\n", entry.Buf)
	// Output: two
}

// A peer that knows the key uses the memory while its owner does nothing.
func ExampleEndpoint_Register() {
	ctx := context.Background()
	client, server, to := examplePair()
	defer client.Close()
	defer server.Close()

	region, err := server.Register(make([]byte, 64), rxd.RemoteRead|rxd.RemoteWrite)
	must(err)
	defer region.Close()
	key := region.Key() // a real server would send it in a message

	_, err = client.Do(ctx, rxd.Op{Kind: rxd.OpWrite, Peer: to, Key: key, Offset: 8, Buf: []byte("remote")})
	must(err)
	region.Do(func(mem []byte) { fmt.Printf("%s\n", mem[8:14]) })

	for range 2 {
		old, err := client.FetchAdd(ctx, to, key, 0, 5)
		must(err)
		fmt.Println(old)
	}
	// Output:
	// remote
	// 0
	// 5
}

// The server answers once two writes have landed, with no goroutine of its own.
func ExampleEndpoint_PostAfter() {
	client, server, to := examplePair()
	defer client.Close()
	defer server.Close()
	back, err := server.AV().Insert(client.LocalAddr())
	must(err)

	mem := make([]byte, 6)
	region, err := server.Register(mem, rxd.RemoteWrite)
	must(err)
	var writes cq.Counter
	region.SetCounter(&writes, rxd.RemoteWrite)
	_, err = server.PostAfter(&writes, 2, rxd.Op{Kind: rxd.OpSend, Peer: back, Buf: mem})
	must(err)

	_, err = client.Post(
		rxd.Op{Kind: rxd.OpWrite, Peer: to, Key: region.Key(), Offset: 3, Buf: []byte("fab")},
		rxd.Op{Kind: rxd.OpWrite, Peer: to, Key: region.Key(), Offset: 0, Buf: []byte("udp")},
	)
	must(err)
	buf := make([]byte, 6)
	_, err = client.Do(context.Background(), rxd.Op{Kind: rxd.OpRecv, Peer: to, Buf: buf})
	must(err)
	fmt.Printf("%s\n", buf)
	// Output: udpfab
}
