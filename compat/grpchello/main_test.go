package main

import (
	"testing"

	"github.com/udpfab/udpfab/internal/testnet"
)

var program = testnet.Register("grpchello", func([]string) error { return run() })

func TestMain(m *testing.M) { testnet.Main(m) }

func TestRun(t *testing.T) {
	process := testnet.NewHost(t).Start(program.Command())
	if got, want := process.ReadLine(), "the server is SERVING"; got != want {
		t.Errorf("it printed %q, want %q", got, want)
	}
	if err := process.Wait(); err != nil {
		t.Error(err)
	}
}
