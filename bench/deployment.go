package main

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strconv"

	"github.com/udpfab/udpfab/internal/testnet"
)

// A deployment runs a case as programs really run, on cores that they share.
type deployment struct {
	oneCore   bool // every process is pinned to the same core
	busyLoops bool // a process that never sleeps runs on each core
	clients   int  // processes; zero means one
	members   int  // if not zero, this many processes serve and call each other
	procs     int  // GOMAXPROCS; zero leaves the default
	quota     int  // percent of a core that a cgroup allows each process; zero means no limit
}

// unpinned is one client and one server, on any cores.
var unpinned = &deployment{}

// Without a deployment, the client has the first core and the server the second.
const clientCore, serverCore, anyCore = 0, 1, -1

// crowdPerProcess keeps each process of a crowd within its limit on descriptors.
const crowdPerProcess = 2000

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// startAll starts the trial's processes, each once the one before it is ready.
func (t *trial) startAll() {
	k, d := t.contender, cmp.Or(t.benchCase.deployment, unpinned)
	ofClients, ofServers := clientCore, serverCore
	switch {
	case d.oneCore:
		ofServers = clientCore
	case t.benchCase.deployment != nil, k.spread:
		ofClients, ofServers = anyCore, anyCore
	}
	start := func(host *testnet.Host, core int, p placement) (g greeting) {
		p.Cgroup = t.cgroupWithQuota(d.quota)
		t.read(t.start(host, core, p), &g)
		return g
	}

	if d.busyLoops {
		for core := range runtime.NumCPU() {
			start(t.client, core, placement{Role: busyLoopRole})
		}
	}
	if d.members > 0 {
		hosts := [2]*testnet.Host{t.client, t.server}
		var members []netip.AddrPort
		for i := range d.members {
			members = append(members, netip.AddrPortFrom(hosts[i%2].IPv4, uint16(fixedPort+i)))
		}
		for i, addr := range members {
			start(hosts[i%2], ofClients, placement{Role: clientRole, Server: true, Local: addr, Members: members})
		}
		return
	}
	if k.beside != nil {
		other := start(t.server, ofServers, placement{Role: otherServerRole, Server: true})
		start(t.client, ofClients, placement{Role: otherClientRole, Peer: other})
	}
	var server greeting
	if !k.alone {
		server = start(t.server, ofServers, placement{Role: serverRole, Server: true})
		for range k.crowd / crowdPerProcess {
			start(t.client, ofClients, placement{Role: crowdRole, Peer: server})
		}
	}
	for range max(d.clients, 1) {
		start(t.client, ofClients, placement{Role: clientRole, Peer: server})
	}
}

// start fills in the rest of a placement, and starts a worker with it.
func (t *trial) start(host *testnet.Host, core int, p placement) side {
	p.Case, p.Contender, p.Duration = t.benchCase.name, t.contender.name, t.duration
	p.Local, p.ClientHost = cmp.Or(p.Local, netip.AddrPortFrom(t.addrOf(host), 0)), t.addrOf(t.client)
	if t.profile != "" && (p.Role == clientRole || p.Role == serverRole) {
		p.Profile = t.profile + "." + string(p.Role) + ".pprof"
	}
	arg, err := json.Marshal(p)
	t.check("encode a placement", err)
	s := side{host.StartPinned(core, worker.Command(string(arg))), p.Role}
	t.sides = append(t.sides, s)
	return s
}

func (t *trial) addrOf(host *testnet.Host) netip.Addr {
	if t.client == t.server {
		return loopback
	}
	return host.IPv4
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
		if _, err := os.Stat(path); err == nil {
			t.check("set a CPU quota", os.WriteFile(path, []byte(quota), 0))
			return dir
		}
	}
	t.Skipf("no cgroup with the cpu controller can be made")
	return ""
}
