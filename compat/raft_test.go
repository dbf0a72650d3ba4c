package compat

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

// valueOf is long enough that a snapshot exceeds a connection's first window.
func valueOf(key string) string { return strings.Repeat(key, 1000) }

// digest relies on fmt, which prints a map in the order of its keys.
func digest(values map[string]string) string {
	return fmt.Sprintf("%d keys, %x", len(values), sha256.Sum256(fmt.Append(nil, values)))
}

// A cluster is three processes, on two hosts.
type cluster struct {
	t         *testing.T
	hosts     []*testnet.Host
	addrs     []string
	dirs      []string
	nodes     []*testnet.Process // nil for one that is down
	leader    int                // the last node that took a write
	committed map[string]string
}

func (c *cluster) start(i int) {
	c.nodes[i] = c.hosts[i].Start(raftNode.Command(append([]string{c.dirs[i], c.addrs[i]}, c.addrs...)...))
	c.nodes[i].ReadLine()
}

func (c *cluster) kill(i int) {
	c.nodes[i].Kill()
	c.nodes[i] = nil
}

func (c *cluster) ask(i int, command string) string {
	_, err := fmt.Fprintln(c.nodes[i].Stdin, command)
	check(c.t, err)
	return c.nodes[i].ReadLine()
}

// until repeats an attempt until its result is the one wanted.
func (c *cluster) until(want string, attempt func() string) {
	c.t.Helper()
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		got := attempt()
		if got == want {
			return
		}
		if time.Since(start) > patience {
			c.t.Fatalf("got %q, want %q", got, want)
		}
	}
}

const noError = "<nil>"

// put writes n new keys, each through whichever node takes it.
func (c *cluster) put(n int) {
	for range n {
		key := fmt.Sprintf("key%05d", len(c.committed))
		c.until(noError, func() string {
			result := "the node is down"
			if c.nodes[c.leader] != nil {
				result = c.ask(c.leader, "put "+key)
			}
			if result != noError {
				c.leader = (c.leader + 1) % len(c.nodes)
			}
			return result
		})
		c.committed[key] = valueOf(key)
	}
}

// agree waits until every node has exactly the writes that were committed.
func (c *cluster) agree() {
	want := digest(c.committed)
	for i := range c.nodes {
		c.until(want, func() string { return c.ask(i, "digest") })
	}
}

func TestRaftThroughKillsAndLoss(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{PerPacket: true})
	defer wantHits(t, p.Loss(0.05))
	c := &cluster{t: t, hosts: []*testnet.Host{p.A, p.B, p.B}, nodes: make([]*testnet.Process, 3), committed: make(map[string]string)}
	for i, h := range c.hosts {
		c.addrs = append(c.addrs, netip.AddrPortFrom(h.IPv4, uint16(7000+i)).String())
		c.dirs = append(c.dirs, t.TempDir())
	}
	for i := range c.nodes {
		c.start(i)
	}
	c.put(40)
	c.agree()

	t.Log("the leader is killed, and catches up from a snapshot")
	old := c.leader
	c.kill(old)
	c.put(40)
	for i, node := range c.nodes {
		if node != nil {
			c.until(digest(c.committed), func() string { return c.ask(i, "digest") })
			c.until(noError, func() string { return c.ask(i, "snapshot") })
		}
	}
	c.start(old)
	c.agree()
	if c.ask(old, "restores") == "0" {
		t.Error("no snapshot was sent")
	}

	t.Log("each node in turn restarts before its peers can have noticed")
	for i := range c.nodes {
		c.kill(i)
		c.start(i)
		c.put(10)
		c.agree()
	}

	t.Log("all are killed at once")
	for i := range c.nodes {
		c.kill(i)
	}
	for i := range c.nodes {
		c.start(i)
	}
	c.put(10)
	c.agree()
}
