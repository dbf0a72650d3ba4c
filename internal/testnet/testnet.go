// Package testnet builds real networks for tests: namespaces, veths and faults,
// all made from Go and all gone when the test ends. Package sim beside it is
// the simulated counterpart.
//
// A test binary calls [Main] or [Init] first:
//
//	func TestMain(m *testing.M) { testnet.Main(m) }
//
//	func TestLossy(t *testing.T) {
//		p := testnet.NewPair(t, testnet.Config{PerPacket: true})
//		var server net.PacketConn
//		p.B.Do(func() { server, _ = net.ListenPacket("udp", ":9000") })
//		loss := p.Loss(0.05) // each way; p.From(p.A).Loss(0.05) is one way
//		// ... send from a socket opened in p.A.Do to p.B.IPv4 ...
//		t.Log(loss.Hits(), "packets were dropped")
//	}
//
// A socket stays in the host where it was opened, whichever goroutine uses it
// later. Code that must live in a host altogether, or be killed, is a [Program]
// that [Host.Start] runs as a process.
//
// Without root the binary runs again in a user namespace, where everything
// works but loading XDP programs and rules that rewrite headers. Where namespaces
// cannot be had at all, as on other systems than Linux, [NewPair] skips the test.
//
// Methods report failure through the TB that made the pair, so call them from
// that test's goroutine.
package testnet

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"time"
)

// TB is the part of testing.TB that this package uses, so that a program can
// supply its own. Fatalf and Skipf must not return.
type TB interface {
	Helper()
	Cleanup(func())
	Fatalf(format string, args ...any)
	Skipf(format string, args ...any)
}

// What a re-executed binary finds in its environment.
const (
	programEnv = "TESTNET_PROGRAM"
	userNSEnv  = "TESTNET_USERNS"
)

var errNoInit = errors.New("TestMain must call testnet.Main or testnet.Init")

// unavailable is why this process cannot make namespaces, or nil if it can.
var unavailable = errNoInit

// Main is a whole TestMain: it calls Init, runs the tests and exits.
func Main(m interface{ Run() int }) {
	Init()
	os.Exit(m.Run())
}

// Init must come first in TestMain or main. It does not return if this process
// was started to run a Program, or if it lacks privileges and has run itself
// again in a user namespace, which has a loopback interface and no other.
func Init() {
	if name, ok := os.LookupEnv(programEnv); ok {
		os.Unsetenv(programEnv)
		unavailable = probe()
		if err := programs[name](os.Args[1:]); err != nil {
			fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	unavailable = gainPrivileges()
}

// Skip skips the test for a reason that lies in the machine. With CI=true it
// fails instead, since CI is meant to have everything.
func Skip(t TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("CI may not skip this: "+format, args...)
	}
	t.Skipf(format, args...)
}

// NeedNamespaces skips the test unless it can make network namespaces.
func NeedNamespaces(t TB) {
	t.Helper()
	if errors.Is(unavailable, errNoInit) {
		t.Fatalf("%v", unavailable)
	}
	if unavailable != nil {
		Skip(t, "needs network namespaces: %v", unavailable)
	}
}

// NeedRoot skips the test unless it runs as the machine's own root on Linux.
// The root of a user namespace does not count.
func NeedRoot(t TB) {
	t.Helper()
	if !realRoot() {
		Skip(t, "needs root on Linux, outside any user namespace")
	}
}

// NeedProgram returns the path of an outside program, or skips the test.
func NeedProgram(t TB, name string) string {
	t.Helper()
	for _, dir := range []string{"", "/usr/sbin/", "/sbin/"} {
		if path, err := exec.LookPath(dir + name); err == nil {
			return path
		}
	}
	Skip(t, "needs the program %s", name)
	return ""
}

// CheckDescriptors fails the test if it ends with a descriptor open that is not
// open now. Call it first, so that it checks after every other cleanup, and not
// in a parallel test. It checks nothing on other systems than Linux.
func CheckDescriptors(t TB) {
	t.Helper()
	if runtime.GOOS != "linux" {
		return
	}
	// The runtime opens its poller on first use, and keeps it.
	r, w, err := os.Pipe()
	check(t, "open a pipe", err)
	r.Close()
	w.Close()

	before := descriptors(t)
	t.Cleanup(func() {
		t.Helper()
		var leaked []string
		if !eventually(time.Second, func() bool {
			leaked = slices.DeleteFunc(descriptors(t), func(d string) bool { return slices.Contains(before, d) })
			return len(leaked) == 0
		}) {
			t.Fatalf("leaked descriptors: %q", leaked)
		}
	})
}

func descriptors(t TB) []string {
	const dir = "/proc/self/fd/"
	entries, err := os.ReadDir(dir)
	check(t, "list descriptors", err)
	var open []string
	for _, e := range entries {
		// The listing's own descriptor is closed by now, and drops out here.
		if target, err := os.Readlink(dir + e.Name()); err == nil {
			open = append(open, e.Name()+" "+target)
		}
	}
	return open
}

func eventually(limit time.Duration, cond func() bool) bool {
	for end := time.Now().Add(limit); !cond(); time.Sleep(time.Millisecond) {
		if time.Now().After(end) {
			return false
		}
	}
	return true
}

func check(t TB, doing string, err error) {
	if err != nil {
		t.Helper()
		t.Fatalf("testnet: %s: %v", doing, err)
	}
}

// Skipped is the error of a [Run] that the machine lacks something for.
type Skipped string

func (s Skipped) Error() string { return string(s) }

// Run stands in for a test, in a program that is not one. It calls f and then the
// cleanups, and returns what was given to Fatalf or Skipf.
func Run(f func(TB)) error {
	r := new(runner)
	err := attempt(func() { f(r) })
	for _, cleanup := range slices.Backward(r.cleanups) {
		err = errors.Join(err, attempt(cleanup))
	}
	return err
}

// A runner fails by panicking as far as attempt.
type runner struct{ cleanups []func() }

type abort struct{ error }

func (r *runner) Helper()                           {}
func (r *runner) Cleanup(f func())                  { r.cleanups = append(r.cleanups, f) }
func (r *runner) Fatalf(format string, args ...any) { panic(abort{fmt.Errorf(format, args...)}) }
func (r *runner) Skipf(format string, args ...any) {
	panic(abort{Skipped(fmt.Sprintf(format, args...))})
}

func attempt(f func()) (err error) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case abort:
			err = r.error
		default:
			panic(r)
		}
	}()
	f()
	return nil
}
