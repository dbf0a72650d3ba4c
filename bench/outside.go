package main

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

// This file has what the peers share that are outside programs.

// secondLine returns what a program prints after its heading.
func (t *trial) secondLine(p *testnet.Process, name string) (line string) {
	for range 2 {
		var err error
		line, err = p.ReadLineWithin(patience + t.duration)
		if err != nil {
			t.Fatalf("no result from %s: %v", name, err)
		}
	}
	return line
}

func (t *trial) microseconds(field string) time.Duration {
	d, err := time.ParseDuration(strings.TrimSpace(field) + "us")
	if err != nil || d <= 0 {
		t.Fatalf("%s printed %q for a time", t.contender.job.Transport, field)
	}
	return d
}

// awaitExits lets programs tidy up their shared memory, but not hang over a lost last ack.
func awaitExits(processes ...*testnet.Process) {
	for _, p := range processes {
		limit := time.AfterFunc(time.Second, p.Kill)
		_ = p.Wait()
		limit.Stop()
	}
}

// awaitListener looks rather than connects: the server takes only one connection.
func (t *trial) awaitListener(port int) {
	listening := fmt.Appendf(nil, ":%04X 00000000:0000 0A", port)
	for end := time.Now().Add(patience); time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
		var table []byte
		var err error
		t.server.Do(func() { table, err = os.ReadFile("/proc/thread-self/net/tcp") })
		if err != nil {
			t.Fatalf("%v", err)
		}
		if bytes.Contains(table, listening) {
			return
		}
	}
	t.Fatalf("%s never listened on port %d", t.contender.job.Transport, port)
}
