package main

import "time"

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
