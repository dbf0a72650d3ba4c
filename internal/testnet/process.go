package testnet

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"
)

// A Program is a function of this binary that can run as a process of its own:
//
//	var echo = testnet.Register("echo", func(args []string) error { ... })
//
//	server := p.B.Start(echo.Command("9000"))
//	server.ReadLine() // it prints a line once it listens
type Program struct{ name string }

var programs = map[string]func(args []string) error{}

// Register names a program. Call it before Init, as a package-level variable's
// initializer does. If main returns an error, the process prints it and exits
// with status 1.
func Register(name string, main func(args []string) error) Program {
	if programs[name] != nil {
		panic("testnet: two programs are named " + name)
	}
	programs[name] = main
	return Program{name}
}

// Command returns a command that runs the program, for [Host.Start].
func (p Program) Command(args ...string) *exec.Cmd {
	self, err := os.Executable()
	cmd := exec.Command(self, args...)
	cmd.Err = errors.Join(err, cmd.Err)
	cmd.Env = append(os.Environ(), programEnv+"="+p.name)
	return cmd
}

// A Process is a command that runs in a host. It is killed when the test ends,
// or if this process dies.
type Process struct {
	// Stdin feeds the process, unless its command had its own.
	Stdin io.WriteCloser
	// Wait waits for the process to exit, as exec.Cmd.Wait does, any number of times.
	Wait func() error

	t      TB
	cmd    *exec.Cmd
	stdout *os.File
	lines  *bufio.Reader
}

// Start runs any command in the host. Unless cmd says otherwise, its output goes
// to ReadLine and its errors to this process's.
func (h *Host) Start(cmd *exec.Cmd) *Process {
	h.t.Helper()
	return h.StartPinned(-1, cmd)
}

// StartPinned is Start on one core, which makes a Go program's GOMAXPROCS 1.
// Cores count from zero among those that this process may use, and wrap round.
// A negative core means any.
func (h *Host) StartPinned(core int, cmd *exec.Cmd) *Process {
	h.t.Helper()
	p := &Process{t: h.t, cmd: cmd, Wait: sync.OnceValue(cmd.Wait)}
	if cmd.Stdin == nil {
		var err error
		p.Stdin, err = cmd.StdinPipe()
		check(h.t, "open a pipe", err)
	}
	if cmd.Stdout == nil {
		// Unlike StdoutPipe, this can still be read after Wait.
		r, w, err := os.Pipe()
		check(h.t, "open a pipe", err)
		defer w.Close()
		h.t.Cleanup(func() { r.Close() })
		cmd.Stdout, p.stdout, p.lines = w, r, bufio.NewReader(r)
	}
	if cmd.Stderr == nil {
		cmd.Stderr = os.Stderr
	}
	h.must("start "+cmd.Path, func() error { return startOn(core, cmd) })
	h.t.Cleanup(p.Kill)
	return p
}

// ReadLine returns the next line of output, without its end. It fails the test
// if the output ends first or a minute passes.
func (p *Process) ReadLine() string {
	p.t.Helper()
	line, err := p.ReadLineWithin(time.Minute)
	check(p.t, "read from "+p.cmd.Path, err)
	return line
}

// ReadLineWithin is ReadLine for a caller that handles failure itself.
func (p *Process) ReadLineWithin(limit time.Duration) (string, error) {
	if p.lines == nil {
		return "", fmt.Errorf("the command has its own Stdout")
	}
	if err := p.stdout.SetReadDeadline(time.Now().Add(limit)); err != nil {
		return "", err
	}
	line, err := p.lines.ReadString('\n')
	return strings.TrimSuffix(line, "\n"), err
}

// Kill sends SIGKILL, if the process still runs, and waits until it is gone.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	_ = p.Wait()
}

// Pause sends SIGSTOP.
func (p *Process) Pause() { check(p.t, "pause a process", p.cmd.Process.Signal(sigStop)) }

// Resume sends SIGCONT.
func (p *Process) Resume() { check(p.t, "resume a process", p.cmd.Process.Signal(sigCont)) }
