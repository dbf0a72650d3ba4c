package main

import (
	"testing"
	"time"
)

func TestFailedSpineCostsLittleMoreThanTheStall(t *testing.T) {
	n := network{leaves: 4, hostsPerLeaf: 4, spines: 4, seed: 5}
	for _, paths := range []int{1, 4} {
		r := n.run(patterns[0], paths, true)
		if r.last > 70*time.Millisecond {
			t.Errorf("with %d paths: %+v", paths, r)
		}
	}
}

func TestSmallClusterStaysNearTheIdeal(t *testing.T) {
	n := network{leaves: 2, hostsPerLeaf: 4, spines: 4, seed: 1}
	for _, p := range patterns {
		p.size = min(p.size, 2<<20)
		for _, failing := range []bool{false, true} {
			r := n.run(p, 4, failing)
			if r.last < r.ideal || r.last > 3*r.ideal+100*time.Millisecond {
				t.Errorf("%s, a spine failing %v: %+v", p.name, failing, r)
			}
		}
	}
}
