package main

import (
	"runtime"
	"time"
)

// This file has the work that competes with a case's traffic for the cores.

// A tree is memory that the collector must trace.
type tree struct{ left, right *tree }

func newTree(depth int) *tree {
	if depth == 0 {
		return nil
	}
	return &tree{newTree(depth - 1), newTree(depth - 1)}
}

// makeGarbage keeps 8 MiB of pointers alive and replaces 256 KiB of them each
// millisecond, so that the collector runs about twenty times a second.
func makeGarbage() {
	var forest [32]*tree
	for i := 0; ; i++ {
		forest[i%len(forest)] = newTree(14)
		time.Sleep(time.Millisecond)
	}
}

func spinForEver() {
	for spins := 0; ; spins++ {
		runtime.KeepAlive(spins)
	}
}

// compute does the given number of steps, and keeps their result so that it must.
func compute(steps int) {
	var x uint64
	for range steps {
		x = x*6364136223846793005 + 1
	}
	runtime.KeepAlive(x)
}
