// Rpc makes calls between two nodes: with deadlines, with failures that can be
// told apart, and with bulk data that moves by remote writes.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

// sleep waits for as long as the request says, or until its caller gives up.
func sleep(ctx context.Context, r *rpc.Request) ([]byte, error) {
	d, err := time.ParseDuration(string(r.Body))
	if err != nil {
		return nil, err
	}
	select {
	case <-time.After(d):
		return fmt.Appendf(nil, "slept %v", d), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func main() {
	server, err := rpc.Open(rxd.Config{Addr: "127.0.0.1:0"})
	check(err)
	server.Handle("sleep", sleep)
	serveBlob(server, make([]byte, 4<<20))

	client, err := rpc.Open(rxd.Config{Addr: "127.0.0.1:0"})
	check(err)
	to, err := client.Endpoint().AV().Insert(server.Endpoint().LocalAddr())
	check(err)

	call := func(limit time.Duration, method, request string) {
		ctx, cancel := context.WithTimeout(context.Background(), limit)
		defer cancel()
		reply, err := client.Call(ctx, to, method, []byte(request), nil)
		fmt.Printf("%s %s: %s\n", method, request, describe(reply, err))
	}
	call(time.Minute, "sleep", "1ms")
	call(50*time.Millisecond, "sleep", "1h")
	call(time.Minute, "sleep", "soon")
	call(time.Minute, "dream", "1ms")

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	blob, err := fetchBlob(ctx, client, to, make([]byte, 8<<20))
	check(err)
	fmt.Printf("fetched %d bytes\n", len(blob))

	check(client.Shutdown(ctx))
	check(server.Shutdown(ctx))
}

func describe(reply []byte, err error) string {
	var failure *rpc.HandlerError
	switch {
	case err == nil:
		return string(reply)
	case errors.As(err, &failure):
		return "the handler said: " + failure.Message
	case errors.Is(err, context.DeadlineExceeded):
		return "out of time"
	case errors.Is(err, rpc.ErrNotSent):
		return "it did not run: " + err.Error()
	}
	return "it may have run: " + err.Error()
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
