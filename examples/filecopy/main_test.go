package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
)

var program = testnet.Register("filecopy", func([]string) error { main(); return nil })

func TestMain(m *testing.M) { testnet.Main(m) }

func TestCopyBetweenHosts(t *testing.T) {
	n := testnet.NewPair(t, testnet.Config{PerPacket: true})
	n.Loss(0.01)
	addr := n.B.IPv4.String() + ":9000"
	for _, size := range []int{0, 1, chunkSize, (window+2)*chunkSize + 7} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			data, dir := rxdtest.Pattern(size, size), t.TempDir()
			from, to := filepath.Join(dir, "from"), filepath.Join(dir, "to")
			rxdtest.Must(t, os.WriteFile(from, data, 0o600))

			receiver := n.B.Start(program.Command("recv", addr, to))
			var bar strings.Builder
			var err error
			n.A.Do(func() { err = run(rxdtest.Context(t), []string{"send", addr, from}, &bar) })
			rxdtest.Must(t, err)
			rxdtest.Must(t, receiver.Wait())

			got, err := os.ReadFile(to)
			rxdtest.Must(t, err)
			rxdtest.Same(t, got, data)
			if size > 0 && !strings.HasSuffix(bar.String(), "#] 100%\n") {
				t.Errorf("the bar is %q", bar.String())
			}
		})
	}
}

func TestExistingFileIsKept(t *testing.T) {
	name := filepath.Join(t.TempDir(), "precious")
	rxdtest.Must(t, os.WriteFile(name, nil, 0o600))
	if err := run(rxdtest.Context(t), []string{"recv", "127.0.0.1:0", name}, nil); !errors.Is(err, fs.ErrExist) {
		t.Error(err)
	}
}
