package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/udpfab/udpfab/internal/decode"
)

func (f *decodeFlags) filters(ctx context.Context) (opts decode.Options, err error) {
	for _, s := range f.ports {
		port, err := strconv.ParseUint(strings.TrimSpace(s), 10, 16)
		if err != nil {
			return opts, fmt.Errorf("--port %q: want a number up to 65535, such as 7471", s)
		}
		opts.Ports = append(opts.Ports, uint16(port))
	}
	for _, s := range f.hosts {
		prefixes, err := decodeHost(ctx, strings.TrimSpace(s))
		if err != nil {
			return opts, fmt.Errorf("--host %q: %w; want a host such as 10.0.0.2, fd00::2 or 10.0.0.0/24", s, err)
		}
		opts.Hosts = append(opts.Hosts, prefixes...)
	}
	return opts, nil
}

func decodeHost(ctx context.Context, s string) ([]netip.Prefix, error) {
	if _, _, err := net.SplitHostPort(s); err == nil {
		return nil, errors.New("a port goes in --port")
	}
	if strings.Contains(s, "/") {
		p, err := netip.ParsePrefix(s)
		return []netip.Prefix{p}, err
	}
	addr, err := netip.ParseAddr(strings.Trim(s, "[]"))
	addrs := []netip.Addr{addr}
	if err != nil && s != "" && isHostName(s) {
		addrs, err = net.DefaultResolver.LookupNetIP(ctx, "ip", s)
	}
	var prefixes []netip.Prefix
	for _, a := range addrs {
		prefixes = append(prefixes, netip.PrefixFrom(a.Unmap(), a.Unmap().BitLen()))
	}
	return prefixes, err
}

// checkPlot finds what would go wrong with --plot before a long capture is read.
func (f *decodeFlags) checkPlot(captures []string) error {
	if f.plot == "" {
		return nil
	}
	if ext := strings.ToLower(filepath.Ext(f.plot)); ext != ".svg" && ext != "" || f.plot == "-" {
		return fmt.Errorf("--plot %s: the picture is an SVG file, so want a name such as flow.svg", f.plot)
	}
	if _, err := os.Stat(filepath.Dir(f.plot)); err != nil {
		return fmt.Errorf("--plot: %w", err)
	}
	if info, err := os.Stat(f.plot); err == nil && info.IsDir() {
		return fmt.Errorf("--plot %s is a directory; want a name such as flow.svg", f.plot)
	}
	if isAnyOf(f.plot, captures) {
		return fmt.Errorf("--plot %s would overwrite the capture", f.plot)
	}
	return nil
}

// A decodeInput is a capture that Ctrl-C can end. It flushes the output before
// each read, so that packets from a live capture show as they come.
type decodeInput struct {
	io.Reader
	name    string
	live    bool // it is not a regular file, so Ctrl-C is its usual end
	ctx     context.Context
	out     *bufio.Writer
	closers []io.Closer
}

func openDecodeInput(cmd *cobra.Command, path string, out *bufio.Writer) (*decodeInput, error) {
	in := &decodeInput{Reader: cmd.InOrStdin(), name: "standard input", ctx: cmd.Context(), out: out}
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		in.Reader, in.name, in.closers = file, path, []io.Closer{file}
	}
	if file, ok := in.Reader.(*os.File); ok {
		switch info, err := file.Stat(); {
		case err != nil: // the first read will say why
		case info.Mode().IsRegular():
			return in, nil
		case info.IsDir():
			in.Close()
			return nil, fmt.Errorf("%s is a directory; name the captures in it, as in %s", in.name, filepath.Join(path, "*.pcap"))
		case term.IsTerminal(int(file.Fd())):
			in.Close()
			return nil, fmt.Errorf("%s is a terminal; name a capture file, or pipe in tcpdump -U -w -", in.name)
		}
	}
	// A read from a pipe cannot be interrupted, so a goroutine does the waiting.
	source := in.Reader
	r, w := io.Pipe()
	context.AfterFunc(in.ctx, func() { w.CloseWithError(context.Canceled) })
	go func() {
		_, err := io.Copy(w, source)
		w.CloseWithError(err)
	}()
	in.Reader, in.closers, in.live = r, append(in.closers, r), true
	return in, nil
}

func (in *decodeInput) Read(b []byte) (int, error) {
	if err := errors.Join(in.ctx.Err(), in.out.Flush()); err != nil {
		return 0, err
	}
	return in.Reader.Read(b)
}

func (in *decodeInput) Close() {
	for _, c := range in.closers {
		c.Close()
	}
}
