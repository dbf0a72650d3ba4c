package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// A bug replaces one piece of source. It is compiled in through an overlay, so
// neither the tree nor the shipped code has a trace of it.
type bug struct{ name, file, right, wrong string }

const native = "rxd/internal/native/"

var bugs = []bug{
	{"ack-without-room", native + "recv.go", "return channel.DropNoRoom", "f.Has = wire.HasPing"},
	{"goodbye-acks-all", native + "initiator.go", "l.Next = min(taken, l.Next)", "_ = l"},
	{"false-not-sent", native + "initiator.go", "op.Started = startOf(op) < taken", "op.Started = false"},
	{"no-confirm", native + "initiator_start.go", "op.Flags&wire.Confirm == 0", "true"},
	{"write-passes-read", native + "initiator_start.go", "in.largeReads > 0 && !isLargeRead(&op.Op)", "false"},
	{"cancel-keeps-buffer", native + "initiator.go", "c.in.recycle(b)", "_ = b"},
	{"endless-credit", native + "credit.go", "pool.free/4)", "1<<20)"},
	{"no-keepalive", native + "conn.go", "return c.liveness.watched || c.busy()", "return c.busy()"},
	{"no-recheck", native + "conn.go", "c.state = rechecking", "_ = c"},
	{"amplifies", native + "path_proof.go", "!pr.chosen && pr.earned < size", "false"},
	{"newest-receive-wins", "rxd/internal/match/receives.go", "b.Seq() < a.Seq()", "b.Seq() > a.Seq()"},
	{"cancel-loses-bytes", "rxd/allocate.go", "m.receive.buffers.Get(buf[:m.reached], uint64(m.at))", "_ = m"},
	{"all-unordered", native + "initiator_start.go", "!op.IsUnordered() {\n\t\treturn ord", "op.Kind == wire.Write && !op.IsUnordered() {\n\t\treturn ord"},
	{"no-watchdog", native + "watchdog.go", "return s.LengthAt(uint64(position)) >= timeout", "return false"},
	{"shutdown-ignores-abort", native + "target.go", "t.takesNewWork() || c.in.bodies.any() || t.servesReads()", "t.takesNewWork()"},
	{"never-gives-way", "rxd/hold.go", "h.busyRounds >= patientRounds || h.gaveWay > 0", "false"},
	{"gives-way-out-of-order", "rxd/hold.go", "waiting.session.peer.takers.followed(r)", "false"},
	{"target-ignores-fence", native + "fence.go", "t.skipFrom = fence + 1", "_ = fence"},
	{"ack-passes-fence", native + "initiator.go", "in.isFenced(op) && !op.IsUnordered()", "false"},
	{"unread-failure-ignored", "rxd/fence.go", "return errUnreadFailure", "return nil"},
	{"truncation-succeeds", "rxd/recv.go", "status = wire.Truncated", "_ = status"},
	{"discard-waits", "rxd/recv.go", "case r.flags&Discard != 0:\n\t\tr.discard(m)", "case false:"},
	{"shutdown-drops", "rxd/lifecycle.go", "closeErr := e.closeKeepingMessages()", "closeErr := e.Close()"},
	{"rights-ignored", "rxd/access.go", "rights&^r.access != 0", "false"},
	{"trigger-early", "internal/progress/counter.go", "c.triggers.Due(v)", "c.triggers.Due(v + 1)"},
}

// layerBugs are for the models of stream and rpc, which are tests in internal/test/layers.
var layerBugs = []bug{
	{"impatient", "stream/transport.go", "= 2 * time.Minute", "= 30 * time.Second"},
	{"cut-ends-cleanly", "internal/mux/stream.go", "case s.in.isComplete():", "case s.in.isComplete() || s.isCut():"},
	{"overlap-shifts", "internal/mux/recv_buffer.go", "data = data[b.got.Base-at:]", "data = data[:hi-b.got.Base]"},
	{"window-not-resent", "internal/mux/send.go", "s.status.due || s.status.unacked", "s.status.due"},
	{"read-hangs", "stream/conn.go", "c.stream.ReadErr() != nil", "c.stream.ReadErr() != nil && c.stream.Err() == nil"},
	{"close-hides-loss", "stream/close.go", "|| c.linger == 0 && c.closed.Load() {", "|| c.linger == 0 && c.closed.Load() || c.stream.Err() != nil {"},
	{"false-loss", "internal/mux/stream.go", "held = s.peerHeld", "held = min(held, s.peerHeld)"},
	{"shutdown-forgets", "stream/close.go", `c.transport.losses.add(c.opError("close", c.loss))`, "_ = c"},
	{"dial-after-restart", "stream/dial.go", "s.Stale(), err", "false, err"},
	{"call-runs-twice", "internal/mux/stream.go", "&& s.id.Number() >= s.set.PeerUnseen", ""},
	{"goodbye-leaves-doubt", native + "close.go", "c.streams.PeerUnseen = f.Unseen", "_ = f"},
	{"handler-stays", "rpc/accept.go", "case s.stream.Abandoned():", "case s.stream.Abandoned() && s.stream.Err() == nil:"},
	{"call-left-open", "rpc/call_frames.go", "c.stream.Close()", "_ = c"},
}

// apply returns the path of b's file under root, and its text with b in it.
func (b bug) apply(root string) (path, text string, err error) {
	path = filepath.Join(root, b.file)
	source, err := os.ReadFile(path)
	if err != nil {
		return "", "", err
	}
	if n := strings.Count(string(source), b.right); n != 1 {
		return "", "", fmt.Errorf("%s has %q %d times: update the bug %s in plant.go", b.file, b.right, n, b.name)
	}
	return path, strings.Replace(string(source), b.right, b.wrong, 1), nil
}

// plant checks that some seed fails with the named bug, or with each of "all".
func plant(name string, seeds uint64) error {
	root, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}").Output()
	if err != nil {
		return fmt.Errorf("find the module: %w", err)
	}
	var names, missed []string
	for _, b := range slices.Concat(bugs, layerBugs) {
		names = append(names, b.name)
		if name != "all" && name != b.name {
			continue
		}
		finding, err := b.hunt(strings.TrimSpace(string(root)), seeds)
		if err != nil {
			return err
		}
		if finding == "" {
			finding, missed = "MISSED", append(missed, b.name)
		}
		fmt.Printf("%-20s %s\n", b.name, finding)
	}
	if name != "all" && !slices.Contains(names, name) {
		return fmt.Errorf("no bug is named %q; there are %s", name, strings.Join(names, ", "))
	}
	if missed != nil {
		return fmt.Errorf("%d seeds missed %s", seeds, strings.Join(missed, ", "))
	}
	return nil
}

// failure finds what either kind of model says of a seed that fails.
var failure = regexp.MustCompile(`(seed \d+|Model/\d+:) .*`)

// hunt builds b's model with b, and returns the first failure that it reports.
func (b bug) hunt(root string, seeds uint64) (finding string, err error) {
	path, text, err := b.apply(root)
	if err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp("", "plant")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(dir)
	source, overlay := filepath.Join(dir, "bug.go"), filepath.Join(dir, "overlay.json")
	mapping := fmt.Appendf(nil, `{"Replace": {%q: %q}}`, path, source)
	if err := errors.Join(os.WriteFile(source, []byte(text), 0o600), os.WriteFile(overlay, mapping, 0o600)); err != nil {
		return "", err
	}
	args := []string{"run", "-overlay", overlay, "./internal/cmd/simulate"}
	if slices.Contains(layerBugs, b) {
		args = []string{"test", "-overlay", overlay, "-vet=off", "-timeout=0", "./internal/test/layers", "-run", "Model", "-failfast"}
	}
	run := exec.Command("go", append(args, "-seeds", fmt.Sprint(seeds))...)
	run.Dir = root
	out, err := run.CombinedOutput()
	if err == nil {
		return "", nil
	}
	finding = failure.FindString(string(out))
	if finding == "" {
		return "", fmt.Errorf("run with %s: %w\n%s", b.name, err, out)
	}
	return finding, nil
}
