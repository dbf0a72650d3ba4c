package compat

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/udpfab/udpfab/stream"
)

const natsModule = "github.com/nats-io/nats-server/v2"

func goCommand(t *testing.T, args ...string) string {
	t.Helper()
	var complaint bytes.Buffer
	cmd := exec.Command("go", args...)
	cmd.Stderr = &complaint
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s", cmd, err, &complaint)
	}
	return strings.TrimSpace(string(out))
}

// natsCommand builds nats-server from a copy in which the one line that listens is changed.
// The build cache makes all but the first build quick.
func natsCommand(t *testing.T, addr netip.AddrPort) *exec.Cmd {
	dir := t.TempDir()
	source, modfile, program := filepath.Join(dir, "source"), filepath.Join(dir, "go.mod"), filepath.Join(dir, "nats-server")
	goCommand(t, "mod", "download", natsModule)
	check(t, os.CopyFS(source, os.DirFS(goCommand(t, "list", "-m", "-f", "{{.Dir}}", natsModule))))
	edit := func(from, to string, pairs ...string) {
		text, err := os.ReadFile(from)
		check(t, err)
		for i := 0; i < len(pairs); i += 2 {
			if !bytes.Contains(text, []byte(pairs[i])) {
				t.Fatalf("%s lacks %q", from, pairs[i])
			}
		}
		check(t, os.WriteFile(to, []byte(strings.NewReplacer(pairs...).Replace(string(text))), 0o600))
	}
	util := filepath.Join(source, "server", "util.go")
	edit(util, util,
		"natsListenConfig.Listen(context.Background(), network, address)", "new(udpfab.ListenConfig).Listen(context.Background(), address)",
		"import (", `import (udpfab "github.com/udpfab/udpfab/stream"`)
	edit("go.mod", modfile)
	edit("go.sum", filepath.Join(dir, "go.sum"))
	goCommand(t, "mod", "edit", "-replace", natsModule+"="+source, modfile)
	goCommand(t, "build", "-trimpath", "-buildvcs=false", "-gcflags="+natsModule+"/...=-N -l", "-modfile", modfile, "-o", program, natsModule)
	return exec.Command(program, "-a", addr.Addr().String(), "-p", strconv.Itoa(int(addr.Port())), "-l", os.DevNull)
}

// A natsStore publishes each value, and keeps those that come to it. A put waits for
// nothing, so a client that puts and exits relies on Close.
type natsStore struct {
	conn   *nats.Conn
	values sync.Map
}

func (*natsStore) Dial(_, addr string) (net.Conn, error) {
	return stream.Dial(context.Background(), addr)
}

func connectNATS(addr string) (keeper, error) {
	s := new(natsStore)
	var err error
	s.conn, err = nats.Connect(addr, nats.SetCustomDialer(s), nats.MaxReconnects(-1), nats.ReconnectWait(50*time.Millisecond))
	if err != nil {
		return nil, err
	}
	return s, nil
}

// subscribe is left to a client that gets, since one that only puts must have nothing to read.
func (s *natsStore) subscribe() error {
	if _, done := s.values.LoadOrStore(s, true); done {
		return nil
	}
	_, err := s.conn.Subscribe(">", func(m *nats.Msg) { s.values.Store(m.Subject, m.Data) })
	return err
}

func (s *natsStore) put(key string, value []byte) error { return s.conn.Publish(key, value) }

func (s *natsStore) get(key string) ([]byte, error) {
	if err := s.subscribe(); err != nil {
		return nil, err
	}
	wait := patience
	if strings.HasPrefix(key, "ping") { // It may have been published to a server that has gone.
		wait = time.Second
	}
	for start := time.Now(); time.Since(start) < wait; time.Sleep(time.Millisecond) {
		if value, ok := s.values.LoadAndDelete(key); ok {
			return value.([]byte), nil
		}
	}
	return nil, errors.New(key + " has not come")
}

func (s *natsStore) Close() error {
	s.conn.Close()
	return nil
}
