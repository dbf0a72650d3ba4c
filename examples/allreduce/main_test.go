package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/coll"
	"github.com/udpfab/udpfab/internal/testnet"
)

func TestMain(m *testing.M) {
	if _, err := coll.FromEnv(); err == nil {
		main()
		return
	}
	testnet.Main(m)
}

// Element i sums to (1+2+3+4)*i.
func Example() {
	main()
	// Unordered output:
	// rank 0 of 4: [0 10 20] ... 1000020
	// rank 1 of 4: [0 10 20] ... 1000020
	// rank 2 of 4: [0 10 20] ... 1000020
	// rank 3 of 4: [0 10 20] ... 1000020
}

func TestUnderMpirun(t *testing.T) {
	args := strings.Fields("--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 3")
	job := testnet.NewHost(t).Start(exec.Command(testnet.NeedProgram(t, "mpirun.openmpi"), append(args, os.Args[0])...))
	for range 3 {
		if line := job.ReadLine(); !strings.HasSuffix(line, "of 3: [0 6 12] ... 600012") {
			t.Errorf("a rank printed %q", line)
		}
	}
	if err := job.Wait(); err != nil {
		t.Error(err)
	}
}
