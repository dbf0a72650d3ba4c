// Package release builds each release from the git history, and has it talk to today's code.
package release

import (
	"archive/zip"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
)

var releases = []string{"860957a"}

func run(t *testing.T, dir string, args ...string) {
	t.Helper()
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
}

// buildAt returns the program in peer/main.go, built against a commit.
func buildAt(t *testing.T, commit string) (program string) {
	dir := t.TempDir()
	archive := filepath.Join(t.TempDir(), "release.zip")
	if out, err := exec.Command("git", "-C", "../../..", "archive", "-o", archive, commit).CombinedOutput(); err != nil {
		testnet.Skip(t, "needs git, and commit %s in the history: %v: %s", commit, err, out)
	}
	files, err := zip.OpenReader(archive)
	rxdtest.Must(t, err)
	defer files.Close()
	rxdtest.Must(t, os.CopyFS(dir, files))
	source, err := os.ReadFile("peer/main.go")
	rxdtest.Must(t, err)
	rxdtest.Must(t, os.WriteFile(filepath.Join(dir, "peer.go"), source, 0o600))
	run(t, dir, "go", "build", "-trimpath", "-o", "peer.exe", "peer.go")
	return filepath.Join(dir, "peer.exe")
}

func converse(t *testing.T, waiter, dialler, protection string) {
	var complaint strings.Builder
	first := exec.CommandContext(t.Context(), waiter, protection)
	first.Stderr = &complaint
	out, err := first.StdoutPipe()
	rxdtest.Must(t, err)
	rxdtest.Must(t, first.Start())
	var addr string
	if _, err := fmt.Fscanln(out, &addr); err == nil {
		run(t, ".", dialler, protection, addr)
	}
	if err := first.Wait(); err != nil {
		t.Errorf("the side that waited: %v: %s", err, &complaint)
	}
}

func TestTalksToEachRelease(t *testing.T) {
	today := filepath.Join(t.TempDir(), "peer.exe")
	run(t, ".", "go", "build", "-o", today, "./peer")
	for _, commit := range releases {
		released := buildAt(t, commit)
		for _, protection := range []string{"plain", "secret"} {
			t.Run(commit+" dials, "+protection, func(t *testing.T) { converse(t, today, released, protection) })
			t.Run(commit+" waits, "+protection, func(t *testing.T) { converse(t, released, today, protection) })
		}
	}
}
