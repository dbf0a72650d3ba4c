// Soak runs every kind of operation, connections and calls among three processes in two namespaces,
// under loss, partitions, stops and restarts, and checks all data as it goes.
//
//	go run ./internal/cmd/soak [-for 20m] [-seed N] [-paths N] [-sealed | -tls]
//
// It fails on a wrong byte, on a message that was repeated or that succeeded
// and never arrived, on an error that no fault explains, on an operation that
// never ends, and on memory that is not flat. It needs Linux, but not root.
package main

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

func main() {
	testnet.Init()
	opts := options{largest: maxSize}
	flag.DurationVar(&opts.length, "for", 20*time.Minute, "how long to run; every fault comes at least once")
	flag.Uint64Var(&opts.seed, "seed", rand.Uint64(), "the seed for the order of faults and for the operations")
	flag.BoolVar(&opts.sealed, "sealed", false, "encrypt the traffic with a secret")
	flag.BoolVar(&opts.tls, "tls", false, "encrypt it with certificates")
	flag.IntVar(&opts.paths, "paths", 1, "stripe each session over so many paths")
	flag.Parse()
	if flag.NArg() > 0 || opts.sealed && opts.tls {
		flag.Usage()
		os.Exit(2)
	}
	var c command
	soak(&c, opts, func(format string, args ...any) { fmt.Printf(format+"\n", args...) })
	c.exit(0)
}

// A command stands in for a test, for package testnet.
type command struct{ cleanups []func() }

func (c *command) Helper()          {}
func (c *command) Cleanup(f func()) { c.cleanups = append(c.cleanups, f) }

func (c *command) Skipf(format string, args ...any) { c.Fatalf(format, args...) }

func (c *command) Fatalf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "soak: "+format+"\n", args...)
	c.exit(1)
}

func (c *command) exit(status int) {
	cleanups := c.cleanups
	c.cleanups = nil // one of them may fail too
	for _, f := range slices.Backward(cleanups) {
		f()
	}
	os.Exit(status)
}
