package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/internal/testnet"
)

// A placement tells a process which part of which case it plays, and where.
type placement struct {
	Case, Contender string
	Role            role
	Duration        time.Duration
	Server          bool
	Local           netip.AddrPort // to bind
	ClientHost      netip.Addr
	Peer            greeting         // the server's, for a client
	Members         []netip.AddrPort // of a case in which all call all
	Rank            int              // in a collective
	Cgroup          string           // a directory, unless empty
	Profile         string           // where to write a CPU profile
}

type role string

const (
	clientRole      role = "client"
	serverRole      role = "server"
	otherClientRole role = "other client" // of the competing traffic
	otherServerRole role = "other server"
	crowdRole       role = "crowd"
	busyLoopRole    role = "busy loop"
	rankRole        role = "rank"
)

// A greeting is the line with which a process says that it is ready.
type greeting struct {
	Addr netip.AddrPort
	Key  uint64 // of the server's memory region
}

// fixedPort is for sockets that must be known before they are open.
const fixedPort = 7000

// A process is one side of a trial, as it sees itself.
type process struct {
	placement
	contender
	*meter
	greeting greeting
}

// A program sets up one side of a job, and returns when that is ready. Its
// goroutines work until the process ends, which it does at the first error.
type program func(*process)

var background = context.Background()

// worker cannot have an initializer, since the cases that it looks through refer to it.
var worker testnet.Program

func init() { worker = testnet.Register("worker", work) }

func work(args []string) error {
	p := &process{meter: newMeter()}
	check(json.Unmarshal([]byte(args[0]), &p.placement))
	log.SetFlags(0)
	log.SetPrefix(fmt.Sprintf("%s, %s, %s: ", p.Case, p.Contender, p.Role))
	cases := allCases()
	c := cases[slices.IndexFunc(cases, func(c benchCase) bool { return c.name == p.Case })]
	p.contender = c.contenders[slices.IndexFunc(c.contenders, func(k contender) bool { return k.name == p.Contender })]
	if p.Role == otherClientRole || p.Role == otherServerRole {
		p.contender = *p.beside
	}
	p.flows = max(p.flows, 1)
	if !p.wildcard {
		p.config.Addr = p.Local.String()
	}
	if p.certified {
		p.config.TLS = testca.Group()
	}
	runtime.GOMAXPROCS(cmp.Or(c.deployment, unpinned).procs) // Zero changes nothing.
	if p.Cgroup != "" {
		check(os.WriteFile(filepath.Join(p.Cgroup, "cgroup.procs"), fmt.Append(nil, os.Getpid()), 0))
	}
	if p.garbage {
		go makeGarbage()
	}
	if p.Server {
		for range p.computing {
			repeat(func() { compute(1 << 20) })
		}
	}
	if p.streams {
		p.conns = p.openStream()
	}
	switch {
	case p.Role == busyLoopRole:
		go spinForEver()
	case p.Role == crowdRole:
		openCrowd(p)
	case p.program != nil:
		p.program(p)
	case p.conns != nil:
		p.overConns(p)
	default:
		p.native(p)
	}
	p.obey()
	return nil
}

// obey greets, measures from one line of input to the next, and prints the result.
// The work goes on until the input ends, so that the other side is not disturbed.
func (p *process) obey() {
	in, out := bufio.NewScanner(os.Stdin), json.NewEncoder(os.Stdout)
	check(out.Encode(p.greeting))
	if !in.Scan() {
		return
	}
	p.startProfile()
	result := p.measure(func() { in.Scan() })
	pprof.StopCPUProfile()
	reported.Store(true)
	check(out.Encode(result))
	in.Scan()
}

func (p *process) startProfile() {
	if p.Profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(p.Profile))))
	}
}

// reported is set once an error can only mean that the other side was killed first.
var reported atomic.Bool

func fail(err error) {
	if reported.Load() {
		os.Exit(0)
	}
	log.Fatal(err)
}

// check ends a worker at an error. The harness then finds it gone, and fails the contender.
func check(err error) {
	if err != nil {
		fail(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// checkLen must stay small enough to be inlined, since it runs for each message.
func checkLen(got, want int) {
	if got != want {
		failLen(got, want)
	}
}

func failLen(got, want int) { fail(fmt.Errorf("a message of %d bytes, want %d", got, want)) }

// repeat calls f over and over, on a goroutine.
func repeat(f func()) {
	go func() {
		for {
			f()
		}
	}()
}

// timeTrips repeats f, times each call, and pauses for the job's gap between two.
func (p *process) timeTrips(f func()) {
	epoch := time.Now()
	repeat(func() {
		start := time.Since(epoch)
		f()
		p.trip(time.Since(epoch)-start, p.reply)
		time.Sleep(p.gap)
	})
}

// callees has an address for each of the process's callers. A mere server has none.
func (p *process) callees() []netip.AddrPort {
	if p.Server {
		return slices.DeleteFunc(slices.Clone(p.Members), func(a netip.AddrPort) bool { return a == p.Local })
	}
	return slices.Repeat([]netip.AddrPort{p.Peer.Addr}, p.flows)
}

// greetWith has the process tell its clients to come to this port.
func (p *process) greetWith(port uint16) { p.greeting.Addr = netip.AddrPortFrom(p.Local.Addr(), port) }

func (j job) replySize() int { return cmp.Or(j.reply, j.size) }

// payload returns a message whose pages are real. Untouched memory is all one
// page of zeros, which never leaves the cache.
func payload(size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(i) | 1
	}
	return b
}
