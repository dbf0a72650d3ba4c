package main

import (
	_ "embed"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/udpfab/udpfab/coll"
	"github.com/udpfab/udpfab/internal/testnet"
)

const ranks = 4

// collAllReduce starts our ranks. The first counts as the client, and so has the profile.
func (t *trial) collAllReduce() metrics {
	first := t.start(t.client, anyCore, placement{Role: clientRole})
	for rank := 1; rank < ranks; rank++ {
		t.start(t.client, anyCore, placement{Role: rankRole, Rank: rank})
	}
	return t.meanOfRanks(first)
}

//go:embed testdata/allreduce.c
var mpiSource string

// mpiAllReduce builds the same program for Open MPI, and runs it on TCP.
func (t *trial) mpiAllReduce() metrics {
	mpirun, mpicc := testnet.NeedProgram(t, "mpirun.openmpi"), testnet.NeedProgram(t, "mpicc.openmpi")
	dir, err := os.MkdirTemp("", "udpfab-bench")
	t.check("make a directory", err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	program := filepath.Join(dir, "allreduce")
	build := exec.Command(mpicc, "-O2", "-o", program, "-x", "c", "-")
	build.Stdin = strings.NewReader(mpiSource)
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("mpicc: %v: %s", err, out)
	}
	args := strings.Fields("--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl tcp,self " +
		"--mca btl_tcp_if_include lo --mca oob_tcp_if_include lo -n " + strconv.Itoa(ranks))
	cmd := exec.Command(mpirun, append(args, program, strconv.Itoa(t.contender.size), fmt.Sprint(t.duration.Seconds()))...)
	cmd.Env = append(cmd.Environ(), "TMPDIR="+dir)
	return t.meanOfRanks(side{t.client.Start(cmd), rankRole})
}

func (t *trial) meanOfRanks(first side) metrics {
	line := t.nextLine(first, 4*patience+2*t.duration)
	awaitExit(first.Process)
	return metrics{mean: t.microseconds(line).Seconds() * 1e6}
}

// timeAllReduce doubles a batch of calls until the slowest rank takes half of the trial's
// duration for it, and prints the microseconds of a call. The earlier batches warm up.
func timeAllReduce(p *process) {
	root := netip.AddrPortFrom(loopback, fixedPort)
	g := must(coll.Join(background, coll.Config{Rank: p.Rank, Size: ranks, Root: root.String()}))
	p.startProfile()
	data := slices.Repeat([]float32{1}, p.size/4)
	for calls := 1; ; calls *= 2 {
		check(g.Barrier(background))
		start := time.Now()
		for range calls {
			check(coll.AllReduce(background, g, coll.Sum, data))
		}
		took := []float64{time.Since(start).Seconds()}
		check(coll.AllReduce(background, g, coll.Max, took))
		if calls > 1 && took[0] >= p.Duration.Seconds()/2 {
			pprof.StopCPUProfile()
			fmt.Printf("%f\n", took[0]/float64(calls)*1e6)
			g.Close()
			os.Exit(0)
		}
	}
}
