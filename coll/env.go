package coll

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
)

// A launcher is the names of the variables that one program sets for its ranks.
type launcher struct {
	rank, size string
	localSize  string   // the ranks on this host
	job        []string // together they name the run
	hosts      string   // a host list that starts with rank 0's
}

// launchers has the innermost first: torchrun can run under mpirun, and both under Slurm.
var launchers = []launcher{
	{rank: "RANK", size: "WORLD_SIZE", localSize: "LOCAL_WORLD_SIZE", job: []string{"TORCHELASTIC_RUN_ID"}},
	{rank: "OMPI_COMM_WORLD_RANK", size: "OMPI_COMM_WORLD_SIZE", localSize: "OMPI_COMM_WORLD_LOCAL_SIZE", job: []string{"PMIX_NAMESPACE"}},
	{rank: "SLURM_PROCID", size: "SLURM_STEP_NUM_TASKS", job: []string{"SLURM_JOB_ID", "SLURM_STEP_ID"}, hosts: "SLURM_STEP_NODELIST"},
}

// ErrNoLauncher is the error of [FromEnv] in a process that was started by itself.
var ErrNoLauncher = errors.New("coll: no launcher has set this process's rank: use torchrun, mpirun or srun, or set RANK and WORLD_SIZE")

// FromEnv returns the Config of a process that torchrun, Open MPI's mpirun or Slurm's
// srun has started. MASTER_ADDR and MASTER_PORT set Root under any of them.
func FromEnv() (Config, error) {
	for _, l := range launchers {
		if env(l.rank) != "" && env(l.size) != "" {
			return l.config()
		}
	}
	return Config{}, ErrNoLauncher
}

func env(name string) string { return strings.TrimSpace(os.Getenv(name)) }

func (l launcher) config() (cfg Config, err error) {
	if cfg.Size, err = envNumber(l.size, 1, maxSize); err != nil {
		return Config{}, err
	}
	if cfg.Rank, err = envNumber(l.rank, 0, cfg.Size-1); err != nil {
		return Config{}, err
	}
	for _, name := range l.job {
		cfg.Job = strings.Trim(cfg.Job+"."+env(name), ".")
	}
	// Jobs that share a host should differ, and stay below the ports that Linux hands out.
	port := 20000 + int(hash(cfg.Job)%10000)
	if env("MASTER_PORT") != "" {
		if port, err = envNumber("MASTER_PORT", 1, 65535); err != nil {
			return Config{}, err
		}
	}
	host := cmp.Or(strings.Trim(env("MASTER_ADDR"), "[]"), firstHost(env(l.hosts)))
	if host == "" && cfg.Size > 1 && env(l.localSize) != env(l.size) {
		return Config{}, errors.New("coll: set MASTER_ADDR to the host of rank 0")
	}
	cfg.Root = net.JoinHostPort(cmp.Or(host, "127.0.0.1"), strconv.Itoa(port))
	return cfg, nil
}

func envNumber(name string, least, most int) (int, error) {
	n, err := strconv.Atoi(env(name))
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("coll: %s is %q, and must be a number from %d to %d", name, env(name), least, most)
	}
	return n, nil
}

var hostRange = regexp.MustCompile(`\[(\d+)[\d,-]*\]`)

// firstHost returns the first name in one of Slurm's lists, such as "gpu[07-09,12],cpu1".
func firstHost(list string) string {
	first, _, _ := strings.Cut(hostRange.ReplaceAllString(list, "$1"), ",")
	return first
}
