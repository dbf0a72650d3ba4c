package compat

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/stream"
)

// A service is someone else's server and client, used as a store of values. Each runs
// in a process of its own, with stream.Listen and stream.Dial in place of package net's.
type service struct {
	// serve runs the server until stop is closed, and then ends it as its authors advise.
	serve func(ln net.Listener, stop <-chan struct{}) error
	// command, in place of serve, returns a server that listens by itself and ends on SIGINT.
	command func(t *testing.T, addr netip.AddrPort) *exec.Cmd
	connect func(addr string) (keeper, error)
}

type keeper interface {
	put(key string, value []byte) error
	get(key string) ([]byte, error)
	Close() error
}

var services = map[string]service{
	"fasthttp": {serve: serveFastHTTP, connect: connectFastHTTP},
	"nats":     {command: natsCommand, connect: connectNATS},
	"redis":    {serve: serveRedis, connect: connectRedis},
	"sftp":     {serve: serveSFTP, connect: connectSFTP},
}

func contentOf(key string, size int) []byte {
	var seed [32]byte
	copy(seed[:], key)
	value := make([]byte, size)
	_, _ = rand.NewChaCha8(seed).Read(value)
	return value
}

func wantValue(s keeper, key string, size int) error {
	got, err := s.get(key)
	if err == nil && !bytes.Equal(got, contentOf(key, size)) {
		err = fmt.Errorf("%s has %d bytes that are not the %d put there", key, len(got), size)
	}
	return err
}

// exercise puts and gets values of many sizes from several goroutines.
func exercise(s keeper, round string) error {
	var g errgroup.Group
	for caller := range 4 {
		g.Go(func() error {
			for _, size := range []int{1, 5000, 100 << 10, lastSize} {
				key := fmt.Sprint(round, "-", caller, "-", size)
				if err := s.put(key, contentOf(key, size)); err != nil {
					return err
				}
				if err := wantValue(s, key, size); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return g.Wait()
}

const lastSize = 700 << 10

var serverProgram = testnet.Register("server", func(args []string) error {
	ln, err := stream.Listen(args[1])
	if err != nil {
		return err
	}
	stop := make(chan struct{})
	go func() {
		bufio.NewScanner(os.Stdin).Scan()
		close(stop)
	}()
	return services[args[0]].serve(ln, stop)
})

// persist repeats f as a program on TCP would while its server starts.
func persist(f func() error) (err error) {
	for start := time.Now(); time.Since(start) < patience/2; time.Sleep(50 * time.Millisecond) {
		if err = f(); err == nil {
			break
		}
	}
	return err
}

// clientProgram does what each line of its input says, and prints the outcome.
var clientProgram = testnet.Register("client", func(args []string) error {
	var s keeper
	err := persist(func() (err error) {
		s, err = services[args[0]].connect(args[1])
		return err
	})
	if err != nil {
		return err
	}
	ping := func() error {
		key := fmt.Sprint("ping-", rand.Uint64())
		return errors.Join(s.put(key, contentOf(key, 1)), wantValue(s, key, 1))
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		switch step := lines.Text(); step {
		case "put and exit":
			return errors.Join(s.put("last", contentOf("last", lastSize)), s.Close())
		case "get":
			fmt.Println(wantValue(s, "last", lastSize))
		case "fail":
			fmt.Println(ping() != nil)
		default:
			fmt.Println(errors.Join(persist(ping), exercise(s, step)))
		}
	}
	return nil
})

func TestServices(t *testing.T) {
	for name := range services {
		for network, loss := range map[string]float64{"clean": 0, "loss": 0.05} {
			t.Run(name+"/"+network, func(t *testing.T) { runService(t, name, loss) })
		}
	}
}

func runService(t *testing.T, name string, loss float64) {
	p := testnet.NewPair(t, testnet.Config{PerPacket: loss > 0})
	if loss > 0 {
		defer wantHits(t, p.Loss(loss))
	}
	p.B.Sysctl("net.ipv4.icmp_ratelimit", "0") // Otherwise each of a client's many refused dials takes a second.
	addr := netip.AddrPortFrom(p.B.IPv4, 9000)
	var cmd *exec.Cmd
	startServer := func() *testnet.Process {
		cmd = serverProgram.Command(name, addr.String())
		if command := services[name].command; command != nil {
			cmd = command(t, addr)
		}
		return p.B.Start(cmd)
	}
	server := startServer()
	client := p.A.Start(clientProgram.Command(name, addr.String()))
	step := func(what, want string) {
		t.Helper()
		fmt.Fprintln(client.Stdin, what)
		if got, err := client.ReadLineWithin(patience); got != want {
			t.Fatalf("%s: got %q and %v", what, got, err)
		}
	}
	step("first", "<nil>")

	server.Kill()
	server = startServer()
	step("restarted", "<nil>")

	leaver := p.A.Start(clientProgram.Command(name, addr.String()))
	fmt.Fprintln(leaver.Stdin, "put and exit")
	check(t, leaver.Wait())
	step("get", "<nil>")

	if services[name].command != nil {
		check(t, cmd.Process.Signal(os.Interrupt))
	}
	check(t, server.Stdin.Close())
	check(t, server.Wait())
	step("fail", "true")
}
