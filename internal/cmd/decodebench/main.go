//go:build linux

// Decodebench times "rxdping decode --summary" on a growing capture, beside tshark,
// and gives the peak memory of each. The capture has no name, so it is never left behind.
//
//	go build ./cmd/rxdping
//	go run ./internal/cmd/decodebench -traffic bulk
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/wire"
)

var (
	rxdping = flag.String("rxdping", "./rxdping", "the `program` to measure")
	kind    = flag.String("traffic", "bulk", "bulk, small or flows")
	size    = flag.Int64("mb", 1000, "the capture's final size")
	limit   = flag.Duration("tshark", 5*time.Minute, "when to cut tshark off; 0 leaves it out")
)

const (
	burst     = 16 // packets to an ack
	lossEvery = 12 // bursts

	pcapHeaderLen = 24
	row           = "%-8v %-8v %8v %10v %8v %12v\n"
)

func main() {
	flag.Parse()
	t, ok := traffics[*kind]
	if !ok {
		log.Fatalf("-traffic %q: want bulk, small or flows", *kind)
	}
	file, err := os.CreateTemp("", "measure-*.pcap")
	check(err)
	check(os.Remove(file.Name()))
	path := fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), file.Fd())
	defer file.Close()

	fmt.Printf(row, "program", "traffic", "file MB", "packets", "seconds", "peak RSS MB")
	for _, part := range []int64{4, 2, 1} {
		t.grow(file, *size*1e6/part)
		check(file.Sync()) // or writing back would be timed too
		out := t.run(context.Background(), *rxdping, "decode", "--summary", "--json", path)
		var got counts
		lines := bytes.Split(bytes.TrimSpace(out), []byte("\n"))
		check(json.Unmarshal(lines[len(lines)-1], &got))
		if got != t.counts {
			check(fmt.Errorf("the summary has %+v, and the capture %+v", got, t.counts))
		}
	}
	if *limit > 0 {
		ctx, cancel := context.WithTimeout(context.Background(), *limit)
		defer cancel()
		t.run(ctx, "tshark", "-r", path, "-q", "-z", "conv,udp")
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// run prints the row of a program, which ctx may cut off, and returns its output.
func (t *traffic) run(ctx context.Context, program string, args ...string) []byte {
	var stderr bytes.Buffer
	cmd, start := exec.CommandContext(ctx, program, args...), time.Now()
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	seconds := fmt.Sprintf("%.2f", time.Since(start).Seconds())
	if cmd.ProcessState != nil && ctx.Err() != nil {
		seconds = ">" + seconds
	} else if err != nil {
		log.Fatalf("%s: %v\n%s", program, err, &stderr)
	}
	// Linux starts a child's peak at its parent's, so this is an upper bound.
	peak := float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss) * 1024
	fmt.Printf(row, filepath.Base(program), *kind, t.written/1e6, t.Packets, seconds, math.Round(peak/1e6))
	return out
}

// counts are what a summary must find.
type counts struct{ Packets, Messages, Retransmits int }

// A traffic writes scripted conversations.
type traffic struct {
	size    uint64 // of a message
	flows   int
	scripts []*dt.Script
	bursts  int
	now     time.Duration
	written int64
	counts
}

var traffics = map[string]traffic{"bulk": {size: 1400, flows: 1}, "small": {size: 64, flows: 1}, "flows": {size: 1400, flows: 8000}}

// grow writes until the capture has size bytes.
func (t *traffic) grow(file io.Writer, size int64) {
	for ; t.written < size; t.bursts++ {
		b := dt.File(t.playBurst())
		if t.written > 0 {
			b = b[pcapHeaderLen:]
		}
		_, err := file.Write(b)
		check(err)
		t.written += int64(len(b))
	}
}

func (t *traffic) playBurst() []dt.Datagram {
	if t.bursts < t.flows {
		t.scripts = append(t.scripts, dt.NewScript(fmt.Sprintf("10.0.0.1:%d", 50000+t.bursts), "10.0.0.2:7471"))
	}
	s := t.scripts[t.bursts%t.flows]
	s.Now = t.now
	if t.bursts < t.flows {
		s.A.Open(false)
	}
	start, offset, message := s.A.Next, s.A.Lanes[wire.Requests], dt.Record(wire.Message, t.size)
	for range burst {
		s.Wait(2 * time.Microsecond)
		s.A.Send(s.A.Records(message))
	}
	s.Wait(20 * time.Microsecond)
	if t.bursts%lossEvery == 0 {
		start++
		s.B.Send(dt.Ack(start, s.A.Next))
		s.A.Send(dt.Chunk(wire.Requests, true, 0, offset, 0, dt.Encode(message)))
		t.Retransmits++
	}
	s.B.Send(dt.Ack(start, s.A.Next))
	played := s.Datagrams
	t.now, s.Datagrams = s.Now, nil
	t.Packets, t.Messages = t.Packets+len(played), t.Messages+burst
	return played
}
