package model

import (
	"bytes"
	"testing"

	"github.com/udpfab/udpfab/internal/observe"
)

func TestGuaranteesHold(t *testing.T) {
	total := Counts{}
	for seed := range uint64(quickSeeds) {
		counts, err := Run(seed+1, nil)
		if err != nil {
			t.Fatalf("%v\nsee it with: go run ./internal/cmd/simulate -trace %d", err, seed+1)
		}
		observe.Add(&total, counts)
	}

	// A scenario that no longer reaches something would pass all the same.
	reached := []string{
		"secret", "certificates", "corruption", "new port", "clean shutdown", "refused",
		"OpSend ok", "OpRecv ok", "OpWrite ok", "OpRead ok", "OpAtomic ok", "OpFetch ok", "OpCompare ok",
		"error: peer unreachable", "error: peer restarted", "error: not sent", "error: operation canceled",
		"error: remote access refused", "error: message truncated", "error: no matching message",
		"error: behind a fence", "truncated send", "received after Shutdown",
	}
	for _, mode := range receiveModes {
		reached = append(reached, metDyingSender(mode))
	}
	for _, a := range actions {
		reached = append(reached, a.name)
	}
	for _, name := range reached {
		if total[name] == 0 {
			t.Errorf("no seed reached %q", name)
		}
	}
}

func TestSeedDecidesTheRun(t *testing.T) {
	for seed := range uint64(15) {
		var first, second bytes.Buffer
		_, _ = Run(seed, &first) // a failure must repeat too
		_, _ = Run(seed, &second)
		if first.Len() == 0 || !bytes.Equal(first.Bytes(), second.Bytes()) {
			t.Errorf("seed %d gave two different traces", seed)
		}
	}
}
