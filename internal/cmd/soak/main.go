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
	"log"
	"math/rand/v2"
	"os"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

func main() {
	testnet.Init()
	opts := options{Largest: maxSize}
	flag.DurationVar(&opts.length, "for", 20*time.Minute, "how long to run; every fault comes at least once")
	flag.Uint64Var(&opts.seed, "seed", rand.Uint64(), "the seed for the order of faults and for the operations")
	flag.BoolVar(&opts.Sealed, "sealed", false, "encrypt the traffic with a secret")
	flag.BoolVar(&opts.TLS, "tls", false, "encrypt it with certificates")
	flag.IntVar(&opts.Paths, "paths", 1, "stripe each session over so many paths")
	flag.Parse()
	if flag.NArg() > 0 || opts.Sealed && opts.TLS {
		flag.Usage()
		os.Exit(2)
	}
	log.SetFlags(0)
	check(testnet.Run(func(t testnet.TB) { soak(t, opts, log.New(os.Stdout, "", 0).Printf) }))
}

// check ends the process at an error that no fault can explain.
func check(err error) {
	if err != nil {
		log.Fatal("soak: ", err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}
