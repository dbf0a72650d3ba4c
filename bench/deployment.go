package main

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strconv"

	"github.com/udpfab/udpfab/internal/testnet"
)

// A deployment runs a case as programs really run, on cores that they share.
// Its runs are never repeated or dropped for stolen time. The zero value is one
// client and one server, unpinned.
type deployment struct {
	oneCore   bool // every process is pinned to the same core
	busyLoops bool // a process that never sleeps runs on each core
	clients   int  // processes; zero means one
	members   int  // if not zero, this many processes serve and call each other
	procs     int  // GOMAXPROCS; zero leaves the default
	quota     int  // percent of a core that a cgroup allows each process; zero means no limit
}

// startDeployed starts the processes of a case that has a deployment.
func (t *trial) startDeployed(d *deployment) (sides []side) {
	core := anyCore
	if d.oneCore {
		core = clientCore
	}
	start := func(role string, core int, j job) (g greeting) {
		s := t.start(role, core, j)
		t.read(s, &g)
		sides = append(sides, s)
		return g
	}
	deploy := func(role string, j job) greeting {
		j.Procs, j.Cgroup = d.procs, t.cgroupWithQuota(d.quota)
		return start(role, core, j)
	}
	if d.busyLoops {
		for core := range runtime.NumCPU() {
			start("busy loop", core, job{Transport: "busy-loop"})
		}
	}

	j := t.contender.job
	if d.members > 0 {
		const firstPort = 7000
		hosts := [2]*testnet.Host{t.client, t.server}
		for i := range d.members {
			j.Members = append(j.Members, netip.AddrPortFrom(hosts[i%2].IPv4, uint16(firstPort+i)))
		}
		for i := range d.members {
			j.Member, j.Server = i, i%2 == 1
			deploy("client", j)
		}
		return sides
	}
	server := j
	server.Server = true
	j.Peer = deploy("server", server)
	for range max(d.clients, 1) {
		deploy("client", j)
	}
	return sides
}

// cgroupWithQuota makes a cgroup that allows a percentage of one core, and
// returns its directory. For zero it makes none.
func (t *trial) cgroupWithQuota(percent int) string {
	if percent == 0 {
		return ""
	}
	testnet.NeedRoot(t)
	const defaultPeriod = 100_000 // microseconds
	quota := strconv.Itoa(defaultPeriod * percent / 100)
	for root, file := range map[string]string{"/sys/fs/cgroup": "cpu.max", "/sys/fs/cgroup/cpu": "cpu.cfs_quota_us"} {
		dir, err := os.MkdirTemp(root, "udpfab-bench")
		if err != nil {
			continue
		}
		t.Cleanup(func() { _ = os.Remove(dir) })
		// The kernel makes the file, but only where the controller is on.
		path := filepath.Join(dir, file)
		if _, err := os.Stat(path); err != nil {
			continue
		}
		if err := os.WriteFile(path, []byte(quota), 0); err != nil {
			t.Fatalf("set a CPU quota: %v", err)
		}
		return dir
	}
	t.Skipf("no cgroup with the cpu controller can be made")
	return ""
}

// settle puts this process where its job says.
func (j job) settle() error {
	if j.Procs > 0 {
		runtime.GOMAXPROCS(j.Procs)
	}
	if j.Garbage {
		go makeGarbage()
	}
	if j.Server {
		for range j.Computing {
			go computeForEver()
		}
	}
	if j.Cgroup == "" {
		return nil
	}
	return os.WriteFile(filepath.Join(j.Cgroup, "cgroup.procs"), fmt.Append(nil, os.Getpid()), 0)
}

func runBusyLoop(_ job, m *meter) error {
	m.ready(greeting{})
	for spins := 0; ; spins++ {
		runtime.KeepAlive(spins)
	}
}
