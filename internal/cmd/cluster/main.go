// Cluster simulates hosts on a leaf-and-spine network, and prints how long three
// patterns of traffic take beside the least that the links allow.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"time"
)

func main() {
	n := network{}
	flag.IntVar(&n.leaves, "leaves", 16, "leaf switches")
	flag.IntVar(&n.hostsPerLeaf, "hosts", 16, "hosts on each leaf")
	flag.IntVar(&n.spines, "spines", 16, "spine switches")
	flag.Uint64Var(&n.seed, "seed", 1, "decides the hash and the permutation")
	only := flag.String("run", "", "run only the rows that match this expression")
	flag.Parse()
	wanted, err := regexp.Compile(*only)
	if err == nil && (n.leaves < 2 || n.hostsPerLeaf < 1 || n.spines < 2) {
		err = errors.New("a network needs two leaves, two spines, and a host on each leaf")
	}
	if err == nil {
		err = report(os.Stdout, n, wanted)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "cluster:", err)
		os.Exit(1)
	}
}

func report(w io.Writer, n network, wanted *regexp.Regexp) error {
	const columns = "%-32v %9v %9v %9v %8v %7v\n"
	fmt.Fprintf(w, columns, "pattern/paths/spines", "ideal ms", "median ms", "last ms", "to ideal", "resent")
	for _, p := range patterns {
		for _, failing := range []bool{false, true} {
			for _, paths := range []int{1, 4} {
				name := fmt.Sprintf("%s/%d/%s", p.name, paths, map[bool]string{false: "whole", true: "one-fails"}[failing])
				if !wanted.MatchString(name) {
					continue
				}
				r, err := n.run(p, paths, failing)
				if err != nil {
					return fmt.Errorf("%s: %w", name, err)
				}
				fmt.Fprintf(w, columns, name, millis(r.ideal), millis(r.median), millis(r.last),
					fmt.Sprintf("%.2fx", float64(r.last)/float64(r.ideal)), fmt.Sprintf("%.1f%%", 100*r.resent))
			}
		}
	}
	return nil
}

func millis(d time.Duration) string { return fmt.Sprintf("%.1f", d.Seconds()*1000) }
