// Allreduce sums a vector over a ring of processes, which are copies of itself.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"strconv"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

const (
	ranks   = 4
	length  = 100_003
	rankEnv = "ALLREDUCE_RANK"
)

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if rank, err := strconv.Atoi(os.Getenv(rankEnv)); err == nil {
		work(ctx, rank)
	} else {
		launch(ctx)
	}
}

// launch starts the ranks, tells each its neighbours' addresses, and prints their results.
func launch(ctx context.Context) {
	var procs [ranks]struct {
		*exec.Cmd
		in   io.Writer
		out  io.Reader
		addr string
	}
	self := must(os.Executable())
	for i := range procs {
		p := &procs[i]
		p.Cmd = exec.CommandContext(ctx, self)
		p.Env, p.Stderr = append(os.Environ(), fmt.Sprint(rankEnv, "=", i)), os.Stderr
		p.in, p.out = must(p.StdinPipe()), must(p.StdoutPipe())
		check(p.Start())
		must(fmt.Fscanln(p.out, &p.addr))
	}
	for i, p := range procs {
		must(fmt.Fprintln(p.in, procs[(i+ranks-1)%ranks].addr, procs[(i+1)%ranks].addr))
	}
	for _, p := range procs {
		must(io.Copy(os.Stdout, p.out))
		check(p.Wait())
	}
}

func work(ctx context.Context, rank int) {
	ep := must(rxd.Listen("127.0.0.1:0"))
	fmt.Println(ep.LocalAddr())
	var left, right string
	must(fmt.Scanln(&left, &right))
	r := ring{ep, rank, ranks, must(ep.AV().Resolve(ctx, left)), must(ep.AV().Resolve(ctx, right))}

	v := make([]float64, length)
	for i := range v {
		v[i] = float64((rank + 1) * i)
	}
	check(r.allReduce(ctx, v))
	// The left rank waits for the ack of its last send, which Shutdown delivers.
	check(ep.Shutdown(ctx))

	total := 0.0
	for _, x := range v {
		total += x
	}
	fmt.Printf("rank %d: %v ... %.0f, total %.0f\n", rank, v[:3], v[length-1], total)
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
