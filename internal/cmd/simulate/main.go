// Simulate runs the randomized simulation of package model.
//
//	go run ./internal/cmd/simulate -seeds 100000    a long run, on every core
//	go run ./internal/cmd/simulate -trace 1234      each step and packet of one seed
//	go run ./internal/cmd/simulate -plant all       check that planted bugs are found
//
// It exits with status 1 if a seed fails or a planted bug is missed.
package main

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/test/model"
)

func main() {
	first := flag.Uint64("first", 1, "the first seed")
	seeds := flag.Uint64("seeds", 20_000, "how many seeds to run")
	counts := flag.Bool("counts", false, "print how often each fault, operation and outcome came up")
	trace := flag.Uint64("trace", 0, "trace this `seed` alone")
	bug := flag.String("plant", "", "run with the bug of this `name` planted, or with each of \"all\"")
	flag.Parse()

	var err error
	switch {
	case flag.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q", flag.Arg(0))
	case *bug != "":
		err = plant(*bug, *seeds)
	case *trace != 0:
		_, err = model.Run(*trace, os.Stdout)
	default:
		err = runSeeds(*first, *seeds, *counts)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "simulate:", err)
		os.Exit(1)
	}
}

// hangTime is how long a seed may run. An endpoint that loops inside one poll
// never returns to the model's own checks.
const hangTime = time.Minute

// runSeeds stops at the first seed that fails.
func runSeeds(first, seeds uint64, printCounts bool) error {
	debug.SetGCPercent(800) // the live heap is a few megabytes
	var mu sync.Mutex
	start, total := time.Now(), model.Counts{}
	workers, ctx := errgroup.WithContext(context.Background())
	workers.SetLimit(runtime.GOMAXPROCS(0))
	for seed := first; seed-first < seeds && ctx.Err() == nil; seed++ {
		workers.Go(func() error {
			watchdog := time.AfterFunc(hangTime, func() {
				debug.SetTraceback("all")
				panic(fmt.Sprintf("seed %d hangs", seed))
			})
			defer watchdog.Stop()
			counts, err := model.Run(seed, nil)
			mu.Lock()
			defer mu.Unlock()
			observe.Add(&total, counts)
			return err
		})
	}
	if err := workers.Wait(); err != nil {
		return err
	}
	if printCounts {
		for _, name := range slices.Sorted(maps.Keys(total)) {
			fmt.Printf("%12d  %s\n", total[name], name)
		}
	}
	fmt.Printf("%d seeds, %d packets, %v\n", seeds, total["packets"], time.Since(start).Round(time.Millisecond))
	return nil
}
