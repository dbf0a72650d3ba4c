package testnet

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

const sigStop, sigCont = unix.SIGSTOP, unix.SIGCONT

// newNamespace makes one whose loopback interface is up. It has no name in the file
// system, so it goes when its descriptor, sockets and processes have, however this process ends.
func newNamespace() (ns netns.NsHandle, err error) {
	err = excursion(func() error {
		if ns, err = netns.New(); err != nil {
			return err
		}
		return raiseLoopback()
	})
	return ns, err
}

func enter(ns netns.NsHandle, f func() error) error {
	return excursion(func() error {
		if err := netns.Set(ns); err != nil {
			return err
		}
		return f()
	})
}

// excursion runs f on a locked thread and then returns the thread to its
// namespace, even if f panics or ends the goroutine.
func excursion(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	if err != nil {
		return err
	}
	defer home.Close()
	// Find out that there is no way back before leaving.
	if err := netns.Set(home); err != nil {
		return err
	}
	defer func() {
		if err := netns.Set(home); err != nil {
			panic(fmt.Sprint("testnet: a thread is stranded in a namespace: ", err))
		}
	}()
	return f()
}

// probe reports why namespaces cannot be made and configured.
func probe() error {
	ns, err := newNamespace()
	if err != nil {
		return err
	}
	return ns.Close()
}

// gainPrivileges returns nil if this process can make namespaces. If not, it
// runs the binary again in a user namespace and exits, or says why it cannot.
func gainPrivileges() error {
	err := probe()
	switch os.Getenv(userNSEnv) {
	case "probe":
		if err != nil {
			fmt.Print(err)
			os.Exit(1)
		}
		os.Exit(0)
	case "run":
		return errors.Join(err, raiseLoopback())
	}
	if err == nil {
		return nil
	}
	// Some systems grant a user namespace and then no rights in it. Tests
	// would lose even their loopback there, so try it out first.
	if out, nsErr := inUserNamespace("probe").Output(); nsErr != nil {
		return fmt.Errorf("%w; in a user namespace: %w %s", err, nsErr, out)
	}
	cmd := inUserNamespace("run")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		return err
	}
	os.Exit(cmd.ProcessState.ExitCode())
	return nil
}

func inUserNamespace(purpose string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe")
	cmd.Args = os.Args
	cmd.Env = append(os.Environ(), userNSEnv+"="+purpose)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		// A thread can return only to a network namespace that its user
		// namespace owns, so the process needs one of those to live in.
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		Pdeathsig:   unix.SIGKILL,
	}
	return cmd
}

func realRoot() bool {
	// Only the first user namespace maps every id. A kernel without user
	// namespaces has no such file.
	ids, err := os.ReadFile("/proc/self/uid_map")
	return os.Geteuid() == 0 && (err != nil || strings.Contains(string(ids), "4294967295"))
}

// startOn starts cmd from the calling thread, which must be locked: the child
// inherits its namespace and its cores.
func startOn(core int, cmd *exec.Cmd) (err error) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = new(syscall.SysProcAttr)
	}
	cmd.SysProcAttr.Pdeathsig = unix.SIGKILL
	if core < 0 {
		return cmd.Start()
	}
	var allowed, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return err
	}
	var cores []int
	for i := 0; len(cores) < allowed.Count(); i++ {
		if allowed.IsSet(i) {
			cores = append(cores, i)
		}
	}
	one.Set(cores[core%len(cores)])
	if err := unix.SchedSetaffinity(0, &one); err != nil {
		return err
	}
	return errors.Join(cmd.Start(), unix.SchedSetaffinity(0, &allowed))
}
