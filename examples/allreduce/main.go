// Allreduce sums a vector over the ranks of a job. Under torchrun, mpirun or srun it is
// one rank. By itself it starts four copies of itself.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/udpfab/udpfab/coll"
)

const length = 100_003

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	cfg, err := coll.FromEnv()
	if errors.Is(err, coll.ErrNoLauncher) {
		launch(ctx, 4)
		return
	}
	check(err)
	g, err := coll.Join(ctx, cfg)
	check(err)
	defer g.Close() // It delivers what other ranks still wait for.

	v := make([]float64, length)
	for i := range v {
		v[i] = float64((g.Rank() + 1) * i)
	}
	check(coll.AllReduce(ctx, g, coll.Sum, v))
	fmt.Printf("rank %d of %d: %v ... %.0f\n", g.Rank(), g.Size(), v[:3], v[length-1])
}

// launch does what a launcher does: it starts the ranks, and tells each which it is.
func launch(ctx context.Context, size int) {
	self, err := os.Executable()
	check(err)
	var ranks errgroup.Group
	for rank := range size {
		cmd := exec.CommandContext(ctx, self)
		cmd.Env = append(os.Environ(), fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size),
			"MASTER_ADDR=127.0.0.1", fmt.Sprint("TORCHELASTIC_RUN_ID=", os.Getpid()))
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		ranks.Go(cmd.Run)
	}
	check(ranks.Wait())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
