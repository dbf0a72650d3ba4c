package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/udpfab/udpfab/internal/testnet"
)

var rxdping = testnet.Register("rxdping", func(args []string) error {
	os.Args = append([]string{"rxdping"}, args...)
	main()
	return nil
})

func TestMain(m *testing.M) {
	// No test asks a real name server. This one knows no name, and never answers for silentName.
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go func() {
			defer server.Close()
			query := make([]byte, 512)
			if n, _ := server.Read(query); bytes.Contains(query[:n], []byte(silentName)) {
				_, _ = io.Copy(io.Discard, server)
			}
		}()
		return client, nil
	}}
	testnet.Main(m)
}

const silentName = "bww"

// An outcome is what a user sees of a run.
type outcome struct {
	t              *testing.T
	args           []string
	code           int
	stdout, stderr string
}

// invoke runs the program in this process. Each argument is split at spaces,
// unless it is a path.
func invoke(t *testing.T, args ...string) outcome {
	o := outcome{t: t, args: splitArgs(args)}
	var stdout, stderr bytes.Buffer
	o.code = run(t.Context(), o.args, &stdout, &stderr)
	o.stdout, o.stderr = stdout.String(), stderr.String()
	return o
}

func splitArgs(args []string) (split []string) {
	for _, arg := range args {
		if filepath.IsAbs(arg) || arg == "" {
			split = append(split, arg)
		} else {
			split = append(split, strings.Fields(arg)...)
		}
	}
	return split
}

func (o outcome) fail(format string, args ...any) {
	o.t.Helper()
	o.t.Logf("rxdping %q exited with %d:\n%s%s", o.args, o.code, o.stdout, o.stderr)
	o.t.Fatalf(format, args...)
}

// want checks the exit code, and that each text was printed.
func (o outcome) want(code int, texts ...string) outcome {
	o.t.Helper()
	if o.code != code {
		o.fail("want exit code %d", code)
	}
	for _, text := range texts {
		if !strings.Contains(o.stdout+strings.ReplaceAll(o.stderr, "\n  ", " "), text) {
			o.fail("want %q", text)
		}
	}
	for line := range strings.Lines(o.stderr) {
		// A word that is too long, such as a path, stays whole.
		breakable := len(strings.Fields(strings.TrimPrefix(line, "rxdping:"))) > 1
		if o.code != 0 && breakable && !strings.Contains(o.stderr, "Usage:") && utf8.RuneCountInString(line) > 80+len("\n") {
			o.fail("this error is over 80 columns: %s", line)
		}
	}
	if strings.ContainsAny(o.stdout+o.stderr, "\x1b\b") {
		o.fail("it printed for a terminal")
	}
	return o
}

// fits checks that no line of the output is wider than a terminal.
func (o outcome) fits() outcome {
	o.t.Helper()
	for line := range strings.SplitSeq(o.stdout, "\n") {
		if utf8.RuneCountInString(line) > 80 {
			o.fail("this is over 80 columns: %s", line)
		}
	}
	return o
}

type object map[string]any

func (o object) number(key string) float64 {
	n, _ := o[key].(float64)
	return n
}

// objects returns the lines of --json that have the given type.
func (o outcome) objects(kind string) (matching []object) {
	o.t.Helper()
	var last object
	for line := range strings.Lines(o.stdout) {
		if last["type"] == "summary" {
			o.fail("a line follows the summary")
		}
		last = nil
		if err := json.Unmarshal([]byte(line), &last); err != nil || last["type"] == nil {
			o.fail("%q is not an object with a type: %v", line, err)
		}
		stamp, _ := last["time"].(string)
		if _, err := time.Parse(time.RFC3339, stamp); o.args[0] != "decode" && (err != nil || last["local_host"] == nil) {
			o.fail("%q lacks the time or this host's name", line)
		}
		if last["type"] == kind {
			matching = append(matching, last)
		}
	}
	if last["type"] != "summary" || (last["error"] != nil) != (o.code != 0) {
		o.fail("the last line is not a summary that agrees with the exit code")
	}
	return matching
}

// summary returns the last object, in which the given keys must be above zero.
func (o outcome) summary(positive ...string) object {
	o.t.Helper()
	s := o.objects("summary")[0]
	for _, key := range positive {
		if s.number(key) <= 0 {
			o.fail("%s is %v", key, s[key])
		}
	}
	return s
}

// background starts a server in this process, and returns its address and a
// function that waits for its end, after Ctrl-C if it is told to.
func background(t *testing.T, args ...string) (addr string, wait func(interrupt bool) outcome) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	o := outcome{t: t, args: append(splitArgs(args), "--json")}
	r, w := io.Pipe()
	var stderr bytes.Buffer
	go func() {
		o.code = run(ctx, o.args, w, &stderr)
		w.Close()
	}()
	lines := bufio.NewReader(r)
	first, _ := lines.ReadString('\n')
	done := make(chan struct{})
	go func() {
		rest, _ := io.ReadAll(lines)
		o.stdout, o.stderr = first+string(rest), stderr.String()
		close(done)
	}()
	wait = func(interrupt bool) outcome {
		if interrupt {
			cancel()
		}
		<-done
		return o
	}
	t.Cleanup(func() { wait(true) })
	var listening struct{ Addr string }
	if err := json.Unmarshal([]byte(first), &listening); err != nil || listening.Addr == "" {
		wait(true).fail("it does not listen")
	}
	return listening.Addr, wait
}

// silentAddr returns the address of a socket that answers nothing.
func silentAddr(t *testing.T) string {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn.LocalAddr().String()
}

func serveLoopback(t *testing.T, args ...string) string {
	t.Helper()
	addr, _ := background(t, append([]string{"serve 127.0.0.1:0"}, args...)...)
	return addr
}

func tempFile(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func newSecretFile(t *testing.T) string { return tempFile(t, invoke(t, "keygen").want(0).stdout) }

// linesOf returns what the parsers get of a file.
func linesOf(t *testing.T, file string) []string {
	lines, err := parseText(strings.NewReader(file), func(lines []string) ([]string, error) { return lines, nil })
	if err != nil {
		t.Fatal(err)
	}
	return lines
}
