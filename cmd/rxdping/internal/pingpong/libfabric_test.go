package pingpong_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/pingpong"
	"github.com/udpfab/udpfab/internal/testnet"
)

const patience = 30 * time.Second

func TestMain(m *testing.M) {
	testnet.Init()
	// A library that Debian's libfabric links would catch a crash, and leave a file behind.
	os.Setenv("IPATH_NO_BACKTRACE", "1")
	os.Exit(m.Run())
}

func TestWithLibfabric(t *testing.T) {
	const rdm = "-p udp;ofi_rxd -e rdm -m "
	for _, tc := range []struct {
		name, args, sizes string
		mode              pingpong.Mode
		ipv6              bool
		rows              int
	}{
		{"dgram", "-p udp -e dgram", "all", pingpong.Datagram, false, 21},
		{"msg", rdm + "msg", "all", pingpong.Message, false, 46},
		{"tagged", rdm + "tagged", "all", pingpong.Tagged, false, 46},
		{"dgram ipv6", "-6 -p udp -e dgram", "", pingpong.Datagram, true, 3},
		{"msg ipv6", "-6 " + rdm + "msg", "", pingpong.Message, true, 6},
	} {
		for _, server := range []string{"go", "libfabric"} {
			t.Run(fmt.Sprint(tc.name, "/", server, " serves"), func(t *testing.T) {
				program := testnet.NeedProgram(t, "fi_pingpong")
				p := testnet.NewPair(t, testnet.Config{StaticNeighbours: true})
				goAddr, cAddr := p.A.IPv4, p.B.IPv4
				if tc.ipv6 {
					goAddr, cAddr = p.A.IPv6, p.B.IPv6
				}
				o := pingpong.Options{Mode: tc.mode, IPv6: tc.ipv6, Iterations: 2, Check: true, Timeout: patience}
				o.Sizes, o.Port = tc.mode.Sizes(tc.sizes == "all"), pingpong.DefaultPort
				args := strings.Fields(tc.args + " -c -I 2")
				if tc.sizes != "" {
					args = append(args, "-S", tc.sizes)
				}

				var output bytes.Buffer
				var c *testnet.Process
				start := func(args ...string) {
					cmd := exec.Command(program, args...)
					cmd.Stdout, cmd.Stderr = &output, &output
					c = p.B.Start(cmd)
				}
				if server == "go" {
					o.Listening = func(netip.AddrPort) { start(append(args, goAddr.String())...) }
				} else {
					o.Server = cAddr
					start(args...)
				}

				ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
				defer cancel()
				rows := 0
				var err error
				p.A.Do(func() {
					run := func() error { return pingpong.Run(ctx, o, func(int, time.Duration) { rows++ }) }
					// fi_pingpong does not say when it is listening.
					for err = run(); errors.Is(err, syscall.ECONNREFUSED); err = run() {
						time.Sleep(10 * time.Millisecond)
					}
				})
				if c == nil {
					t.Fatal(err)
				}
				defer context.AfterFunc(ctx, c.Kill)()
				if err != nil {
					c.Kill()
				}
				if err := errors.Join(err, c.Wait()); err != nil {
					t.Fatalf("%v\n%s", err, &output)
				}
				// Its table has a heading, and "=2" in each row for which both counts agreed.
				if theirs := strings.Count(output.String(), " =2 "); rows != tc.rows || theirs != tc.rows {
					t.Errorf("we ran %d sizes and fi_pingpong %d, want %d\n%s", rows, theirs, tc.rows, &output)
				}
			})
		}
	}
}
