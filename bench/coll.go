package main

import (
	"context"
	_ "embed"
	"fmt"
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

func collCases() []benchCase {
	allReduce := func(name, title string, size int, loss, limit, goal float64) benchCase {
		j := job{Size: size}
		return benchCase{
			name: name, title: "All-reduce of float32 by 4 ranks: " + title, metric: mean, deployment: &deployment{},
			network: network{prepare: func(p *testnet.Pair) {
				if path := p.A.Loopback(testnet.Config{PerPacket: loss > 0}); loss > 0 {
					path.Loss(loss)
				}
			}},
			contenders: j.byEach("rxd-coll", "open-mpi"),
			targets:    []target{atMost("rxd-coll", limit).times("open-mpi"), atMost("rxd-coll", goal).times("open-mpi").asGoal()},
		}
	}
	return group("coll",
		allReduce("allreduce", "64 B", small, 0, 1, 0.5),
		allReduce("allreduce-large", "16 MiB", 16<<20, 0, 1.2, 0.7),
		allReduce("allreduce-loss", "16 MiB at 1% loss", 16<<20, 0.01, 0.25, 0.1),
	)
}

// collAllReduce starts our ranks.
func (t *trial) collAllReduce() metrics {
	var started []*testnet.Process
	for rank := range ranks {
		cmd := collRank.Command(t.allReduceArgs()...)
		if rank == 0 && t.profile != "" {
			cmd = collRank.Command(append(t.allReduceArgs(), t.profile+".pprof")...)
		}
		cmd.Env = append(cmd.Environ(), fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", ranks), "MASTER_ADDR=127.0.0.1")
		started = append(started, t.client.Start(cmd))
	}
	return t.meanOfRanks(started...)
}

//go:embed testdata/allreduce.c
var mpiSource string

// mpiAllReduce builds the same program for Open MPI, and runs it on TCP.
func (t *trial) mpiAllReduce() metrics {
	mpirun, mpicc := testnet.NeedProgram(t, "mpirun.openmpi"), testnet.NeedProgram(t, "mpicc.openmpi")
	dir, err := os.MkdirTemp("", "udpfab-bench")
	if err != nil {
		t.Fatalf("%v", err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	program := filepath.Join(dir, "allreduce")
	build := exec.Command(mpicc, "-O2", "-o", program, "-x", "c", "-")
	build.Stdin = strings.NewReader(mpiSource)
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("mpicc: %v: %s", err, out)
	}
	t.loopbackWithCubic()
	args := strings.Fields("--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl tcp,self " +
		"--mca btl_tcp_if_include lo --mca oob_tcp_if_include lo -n " + strconv.Itoa(ranks))
	cmd := exec.Command(mpirun, slices.Concat(args, []string{program}, t.allReduceArgs())...)
	cmd.Env = append(cmd.Environ(), "TMPDIR="+dir)
	return t.meanOfRanks(t.client.Start(cmd))
}

func (t *trial) allReduceArgs() []string {
	return []string{strconv.Itoa(t.contender.job.Size), fmt.Sprint(t.duration.Seconds())}
}

func (t *trial) meanOfRanks(started ...*testnet.Process) metrics {
	line, err := started[0].ReadLineWithin(4*patience + 2*t.duration)
	if err != nil {
		t.Fatalf("no result from %s: %v", t.contender.name, err)
	}
	awaitExits(started...)
	return metrics{mean: t.microseconds(line).Seconds() * 1e6}
}

// collRank takes bytes, seconds and perhaps the path of a profile.
var collRank = testnet.Register("coll-rank", func(args []string) error {
	size, _ := strconv.Atoi(args[0])
	seconds, _ := strconv.ParseFloat(args[1], 64)
	cfg, err := coll.FromEnv()
	if err != nil {
		return err
	}
	g, err := coll.Join(context.Background(), cfg)
	if err != nil {
		return err
	}
	defer g.Close()
	if len(args) > 2 {
		f, err := os.Create(args[2])
		if err != nil {
			return err
		}
		defer f.Close()
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	return timeAllReduce(context.Background(), g, slices.Repeat([]float32{1}, size/4), seconds)
})

// timeAllReduce doubles a batch of calls until the slowest rank takes half of the given
// time for it, and prints the microseconds of a call. The earlier batches warm up.
func timeAllReduce(ctx context.Context, g *coll.Group, data []float32, seconds float64) error {
	for calls := 1; ; calls *= 2 {
		err := g.Barrier(ctx)
		start := time.Now()
		for i := 0; i < calls && err == nil; i++ {
			err = coll.AllReduce(ctx, g, coll.Sum, data)
		}
		took := []float64{time.Since(start).Seconds()}
		if err := coll.AllReduce(ctx, g, coll.Max, took); err != nil { // After a failure every call fails.
			return err
		}
		if calls > 1 && took[0] >= seconds/2 {
			fmt.Printf("%f\n", took[0]/float64(calls)*1e6)
			return nil
		}
	}
}
