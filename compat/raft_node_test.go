package compat

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/stream"
)

// A streamLayer is all that raft needs in order to run on package stream.
type streamLayer struct{ net.Listener }

func (streamLayer) Dial(addr raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return stream.Dial(ctx, string(addr))
}

// raftNode is one node of a key-value store. Its arguments are its directory, its
// address and those of all nodes. It answers each line of input with one line.
var raftNode = testnet.Register("raft", func(args []string) error {
	kv := &store{values: make(map[string]string)}
	node, err := startRaft(args[0], args[1], args[2:], kv)
	if err != nil {
		return err
	}
	fmt.Println("ready")
	in := bufio.NewScanner(os.Stdin)
	for in.Scan() {
		switch command, key, _ := strings.Cut(in.Text(), " "); command {
		case "put":
			fmt.Println(node.Apply([]byte(key+" "+valueOf(key)), time.Second).Error())
		case "snapshot":
			fmt.Println(node.Snapshot().Error())
		case "digest":
			fmt.Println(digest(kv.copy()))
		case "restores":
			fmt.Println(kv.restores())
		}
	}
	return in.Err()
})

func startRaft(dir, self string, all []string, kv *store) (*raft.Raft, error) {
	ln, err := stream.Listen(self)
	if err != nil {
		return nil, err
	}
	transport := raft.NewNetworkTransport(streamLayer{ln}, 3, 5*time.Second, io.Discard)
	// What a killed process has written survives without a sync.
	logs, err := raftboltdb.New(raftboltdb.Options{Path: filepath.Join(dir, "log"), NoSync: true})
	if err != nil {
		return nil, err
	}
	snapshots, err := raft.NewFileSnapshotStore(dir, 1, io.Discard)
	if err != nil {
		return nil, err
	}

	cfg := raft.DefaultConfig()
	cfg.LocalID, cfg.LogOutput = raft.ServerID(self), io.Discard
	cfg.HeartbeatTimeout, cfg.ElectionTimeout, cfg.LeaderLeaseTimeout = 500*time.Millisecond, 500*time.Millisecond, 500*time.Millisecond
	cfg.TrailingLogs = 4 // so that a node that was down needs a snapshot
	var members raft.Configuration
	for _, addr := range all {
		members.Servers = append(members.Servers, raft.Server{ID: raft.ServerID(addr), Address: raft.ServerAddress(addr)})
	}
	restarted, err := raft.HasExistingState(logs, logs, snapshots)
	if err == nil && !restarted {
		err = raft.BootstrapCluster(cfg, logs, logs, snapshots, transport, members)
	}
	if err != nil {
		return nil, err
	}
	return raft.NewRaft(cfg, kv, logs, logs, snapshots, transport)
}

// A store is the replicated state.
type store struct {
	mu       sync.Mutex
	values   map[string]string
	restored int
}

func (s *store) Apply(entry *raft.Log) any {
	key, value, _ := strings.Cut(string(entry.Data), " ")
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values[key] = value
	return nil
}

func (s *store) Restore(r io.ReadCloser) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.restored++
	clear(s.values)
	return json.NewDecoder(r).Decode(&s.values)
}

func (s *store) restores() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.restored
}

func (s *store) copy() map[string]string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.values)
}

func (s *store) Snapshot() (raft.FSMSnapshot, error) { return snapshot(s.copy()), nil }

type snapshot map[string]string

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	if err := json.NewEncoder(sink).Encode(s); err != nil {
		_ = sink.Cancel()
		return err
	}
	return sink.Close()
}

func (snapshot) Release() {}
