//go:build linux

// Decodebench times "rxdping decode --summary" on a growing capture, beside tshark,
// and gives the peak memory of each. It removes the capture when it is done.
//
//	go build ./cmd/rxdping
//	go run ./internal/cmd/decodebench -traffic bulk
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"
)

var (
	rxdping = flag.String("rxdping", "./rxdping", "the `program` to measure")
	kind    = flag.String("traffic", "bulk", "bulk, small or flows")
	size    = flag.Int64("mb", 1000, "the capture's final size")
	limit   = flag.Duration("tshark", 5*time.Minute, "when to cut tshark off; 0 leaves it out")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := measure(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "measure:", err)
		os.Exit(1)
	}
}

func measure(ctx context.Context) error {
	t, err := newTraffic(*kind)
	if err != nil {
		return err
	}
	file, err := os.CreateTemp("", "measure-*.pcap")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	defer file.Close()

	const row = "%-8v %-8v %8v %10v %8v %12v\n"
	fmt.Printf(row, "program", "traffic", "file MB", "packets", "seconds", "peak RSS MB")
	// run prints a program's row, and returns its output. Only tshark is ever cut off.
	run := func(ctx context.Context, program string, args ...string) ([]byte, error) {
		var stderr bytes.Buffer
		cmd, start := exec.CommandContext(ctx, program, args...), time.Now()
		cmd.Stderr = &stderr
		out, err := cmd.Output()
		seconds := fmt.Sprintf("%.2f", time.Since(start).Seconds())
		if cmd.ProcessState != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
			seconds = ">" + seconds
		} else if err != nil {
			return nil, fmt.Errorf("%s: %w\n%s", program, err, &stderr)
		}
		// Linux starts a child's peak at its parent's, so this is an upper bound.
		peak := float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss) * 1024
		fmt.Printf(row, filepath.Base(program), *kind, t.written/1e6, t.packets, seconds, math.Round(peak/1e6))
		return out, nil
	}
	for _, part := range []int64{4, 2, 1} {
		if err := t.grow(ctx, file, *size*1e6/part); err != nil {
			return err
		}
		if err := file.Sync(); err != nil { // or writing back would be timed too
			return err
		}
		out, err := run(ctx, *rxdping, "decode", "--summary", "--json", file.Name())
		if err != nil {
			return err
		}
		var got struct{ Packets, Messages, Retransmits int }
		lines := bytes.Split(bytes.TrimSpace(out), []byte("\n"))
		if err := json.Unmarshal(lines[len(lines)-1], &got); err != nil {
			return err
		}
		if got.Packets != t.packets || got.Messages != t.messages || got.Retransmits != t.resends {
			return fmt.Errorf("the summary has %+v, and the capture %d, %d and %d", got, t.packets, t.messages, t.resends)
		}
	}
	if *limit == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, *limit)
	defer cancel()
	_, err = run(ctx, "tshark", "-r", file.Name(), "-q", "-z", "conv,udp")
	return err
}
