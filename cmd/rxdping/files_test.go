package main

import (
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

func TestSecretsGoOnlyToPrivateFiles(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has no permission bits")
	}
	shared := func() string {
		path := tempFile(t, "")
		if err := os.Chmod(path, 0o644); err != nil {
			t.Fatal(err)
		}
		return path
	}
	secret, keys, oldCapture, newCapture := shared(), shared(), shared(), filepath.Join(t.TempDir(), "new")
	stdout, err := os.OpenFile(secret, os.O_WRONLY, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer stdout.Close()
	if code := run(t.Context(), []string{"keygen"}, stdout, io.Discard); code != 0 {
		t.Fatalf("keygen exited with %d", code)
	}
	addr := serveLoopback(t, "--secret-file", secret)
	for _, pcap := range []string{oldCapture, newCapture} {
		invoke(t, "-c 1 --secret-file", secret, "--key-log", keys, "--pcap", pcap, addr).want(0)
	}
	for _, path := range []string{secret, keys, oldCapture, newCapture} {
		if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 || info.Size() == 0 {
			t.Errorf("%s: %v, %v", path, info, err)
		}
	}
}

func TestOnlyARunThatStartsReplacesACapture(t *testing.T) {
	pcap := tempFile(t, strings.Repeat("an older file ", 10_000))
	addr, wait := background(t, "serve 127.0.0.1:0 --pcap", pcap)
	invoke(t, "-c 1", addr).want(0)
	wait(true).want(0)
	invoke(t, "serve --pcap", pcap, silentAddr(t)).want(exitLocal, "bind")
	invoke(t, "decode --summary", pcap).want(0, "1 flow")
}
