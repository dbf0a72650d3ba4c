package shm_test

import (
	"errors"
	"runtime"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/shm"
)

func TestMain(m *testing.M) { testnet.Main(m) }

var loopback = linktest.On("127.0.0.1")

func TestConformance(t *testing.T) {
	linktest.Run(t, func(t *testing.T) linktest.Pair {
		return linktest.Pair{
			A:     linktest.Open(t, shm.Driver{}, loopback),
			B:     linktest.Open(t, shm.Driver{}, loopback),
			NoECN: runtime.GOOS != "linux",
		}
	})
}

func TestElsewhereFallsBack(t *testing.T) {
	if runtime.GOOS == "linux" {
		t.Skip("Linux has shared memory")
	}
	if info := linktest.Open(t, shm.Driver{}, loopback).Info(); !strings.Contains(info.Fallback, "needs Linux") {
		t.Errorf("Fallback = %q", info.Fallback)
	}
	if _, err := (shm.Driver{Only: true}).Open(loopback); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("Open with Only: %v", err)
	}
}
