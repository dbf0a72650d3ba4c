package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/decode/chart"
	"github.com/udpfab/udpfab/internal/decode/flow"
	"github.com/udpfab/udpfab/internal/decode/pcap"
)

// decodeMemory is a soft limit on the heap, above what the decoder keeps.
// Without it, garbage would double the memory in use between collections.
const decodeMemory = 72 << 20

type decodeFlags struct {
	hosts, ports  []string
	keyLog, plot  string
	summary, json bool
}

func decodeCommand(out *printer) *cobra.Command {
	var f decodeFlags
	cmd := &cobra.Command{
		Use:   "decode FILE...",
		Short: "Explain a packet capture",
		Long: `Decode prints a line for each rxd packet in a pcap or pcapng file, of either
wire and on any port. With --summary it measures each flow instead, and says
what went wrong. FILE may be gzipped, and - is standard input. Several files
are read as one capture, in order of time.`,
		Example: `  rxdping decode --summary slow.pcap
  rxdping decode --summary client.pcap server.pcap
  rxdping decode --plot slow.svg --port 7471 slow.pcap
  tcpdump -i eth0 -U -w - 'not tcp' | rxdping decode -`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("decode needs a capture file, or - for standard input")
			}
			if i := slices.Index(args, "-"); i >= 0 && slices.Contains(args[i+1:], "-") {
				return errors.New("standard input (-) can be read only once")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			defer limitHeap(decodeMemory)()
			f.summary = f.summary || f.plot != ""
			out.summarized = true
			return f.run(cmd, args, out.warnf)
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&f.summary, "summary", false, "print figures and findings for each flow")
	flags.StringVar(&f.plot, "plot", "", "summarise, and draw the busiest flow in `OUT.svg`")
	flags.StringSliceVar(&f.hosts, "host", nil, "only packets to or from this `address`, network or name")
	flags.StringSliceVar(&f.ports, "port", nil, "only packets to or from this UDP `port`")
	flags.StringVar(&f.keyLog, "key-log", "", "decrypt with the keys that an endpoint logged in `FILE`")
	flags.BoolVar(&f.json, "json", false, "print a JSON object per line")
	return cmd
}

// A decodeResult is what was learned of a capture, even one that proved damaged.
// In JSON it is the summary.
type decodeResult struct {
	Type string `json:"type"`
	decode.Totals
	Flows       int      `json:"flows"`
	Messages    uint64   `json:"messages"`
	Bytes       uint64   `json:"bytes"`
	Retransmits uint64   `json:"retransmits"`
	Findings    int      `json:"findings"`
	Warnings    []string `json:"warnings,omitempty"`
	Error       string   `json:"error,omitempty"`

	flows []*flow.Report
}

func (f *decodeFlags) run(cmd *cobra.Command, paths []string, warnf func(string, ...any)) error {
	out := bufio.NewWriterSize(cmd.OutOrStdout(), 64<<10)
	res, err := f.read(cmd, paths, out)
	if f.plot != "" && err == nil {
		err = f.writePlot(res.flows)
	}
	var writeErr error
	if f.json {
		writeErr = f.printJSON(out, res, err)
	} else if f.summary && res.Packets > 0 {
		for _, r := range res.flows {
			fmt.Fprintln(out, r)
		}
		last := decode.Count(res.Packets, "rxd packet") + " in " + decode.Count(uint64(len(res.flows)), "flow") + decodeRest(res.Totals)
		fmt.Fprint(out, decode.WrapText("", 2, last))
	}
	writeErr = cmp.Or(writeErr, out.Flush())
	for _, w := range res.Warnings {
		warnf("%s", w)
	}
	return cmp.Or(writeErr, err)
}

func (f *decodeFlags) read(cmd *cobra.Command, paths []string, out *bufio.Writer) (res decodeResult, err error) {
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	opts, err := f.filters(ctx)
	if err := cmp.Or(err, f.checkPlot(paths)); err != nil {
		return res, err
	}
	if f.keyLog != "" {
		file, err := os.Open(f.keyLog)
		if err != nil {
			return res, fmt.Errorf("--key-log: %w", err)
		}
		defer file.Close()
		opts.Keys, err = decode.ReadKeyLog(asUTF8(file))
		if err != nil {
			return res, fmt.Errorf("--key-log %s: %w", f.keyLog, err)
		}
		opts.Keys.Rest.Reset(file) // A running endpoint may append to it.
	}
	var files []pcap.File
	anyLive := false
	for _, path := range paths {
		in := pcap.File{Name: "standard input", Reader: cmd.InOrStdin()}
		if path != "-" {
			file, err := os.Open(path)
			if err != nil {
				return res, err
			}
			defer file.Close()
			in = pcap.File{Name: path, Reader: file}
		}
		r, live, err := newDecodeInput(ctx, in, out)
		if err != nil {
			return res, err
		}
		files, anyLive = append(files, pcap.File{Name: in.Name, Reader: r}), anyLive || live
	}
	d, err := decode.NewDecoder(opts, files...)
	if errors.Is(err, context.Canceled) {
		return res, nil
	} else if err != nil {
		return res, err
	}

	analyzer := flow.NewAnalyzer(f.plot != "")
	err = f.printPackets(out, d, analyzer)
	res.Totals, res.Warnings = d.Totals(), d.Warnings()
	res.flows = analyzer.Finish(res.Duration)
	if f.summary {
		res.Warnings = append(res.Warnings, analyzer.Warnings()...)
	}
	if ctx.Err() != nil && !anyLive {
		res.Warnings = append(res.Warnings, "interrupted after "+decode.Count(uint64(res.Frames), "frame")+"; the rest of the file was not read")
	}
	if res.Packets == 0 && err == nil {
		res.Warnings = append(res.Warnings, "found no rxd packets"+decodeRest(res.Totals))
	}
	return res, err
}

// printPackets reads the capture to its end, or until Ctrl-C.
func (f *decodeFlags) printPackets(out io.Writer, d *decode.Decoder, analyzer *flow.Analyzer) error {
	var line []byte
	for {
		p, err := d.Next()
		if errors.Is(err, io.EOF) || errors.Is(err, context.Canceled) {
			return nil
		} else if err != nil {
			return err
		}
		analyzer.Add(p)
		switch {
		case f.summary, p.Copy:
			continue
		case f.json:
			line, err = p.MarshalJSON()
			if err != nil {
				return err
			}
		default:
			line = p.AppendText(line[:0])
		}
		line = append(line, '\n')
		if _, err := out.Write(line); err != nil {
			return err
		}
	}
}

// printJSON prints the last lines: the flows, if they were asked for, and the summary.
func (f *decodeFlags) printJSON(out io.Writer, res decodeResult, failure error) error {
	res.Type, res.Flows = "summary", len(res.flows)
	if failure != nil {
		res.Error = failure.Error()
	}
	enc := json.NewEncoder(out)
	for _, r := range res.flows {
		res.Findings += len(r.Findings)
		for _, d := range r.Directions {
			res.Messages, res.Bytes, res.Retransmits = res.Messages+d.Messages, res.Bytes+d.Bytes, res.Retransmits+d.Resends
		}
		if f.summary {
			if err := enc.Encode(r); err != nil {
				return err
			}
		}
	}
	return enc.Encode(res)
}

// decodeRest describes what a capture holds besides its rxd packets.
func decodeRest(t decode.Totals) string {
	s := decode.Remarks{", among " + decode.Count(uint64(t.Frames), "frame")}
	s.Add(t.Copies, "packet", "; %s seen again at another point")
	s.Add(t.ICMP, "ICMP error", "; %s")
	s.Add(t.Filtered, "datagram", "; %s left out by --host or --port")
	const shown = 6 // of the kinds of other traffic; JSON has them all
	var rest uint64
	for i, c := range t.Skipped {
		switch {
		case i == 0:
			s = append(s, "; skipped "+decode.Count(c.Frames, "frame")+" of "+c.What)
		case i < shown:
			s = append(s, ", "+decode.Count(c.Frames, "frame")+" of "+c.What)
		default:
			rest += c.Frames
		}
	}
	s.Add(rest, "frame", ", %s of other kinds, which --json lists")
	return strings.Join(s, "")
}

func (f *decodeFlags) writePlot(flows []*flow.Report) error {
	svg, err := chart.Draw(flows)
	if err == nil {
		err = os.WriteFile(f.plot, svg, 0o666)
	}
	if err != nil {
		return fmt.Errorf("--plot: %w", err)
	}
	return nil
}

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
	ctx context.Context
	out *bufio.Writer
}

// newDecodeInput wraps a capture, and reports whether that is live: not a regular
// file, so that Ctrl-C is its usual end.
func newDecodeInput(ctx context.Context, in pcap.File, out *bufio.Writer) (_ io.Reader, live bool, _ error) {
	if file, ok := in.Reader.(*os.File); ok {
		switch info, err := file.Stat(); {
		case err != nil: // the first read will say why
		case info.Mode().IsRegular():
			return &decodeInput{file, ctx, out}, false, nil
		case info.IsDir():
			return nil, false, fmt.Errorf("%s is a directory; name the captures in it, as in %s", in.Name, filepath.Join(in.Name, "*.pcap"))
		case term.IsTerminal(int(file.Fd())):
			return nil, false, fmt.Errorf("%s is a terminal; name a capture file, or pipe in tcpdump -U -w -", in.Name)
		}
	}
	// A read from a pipe cannot be interrupted, so a goroutine does the waiting.
	r, w := io.Pipe()
	context.AfterFunc(ctx, func() { w.CloseWithError(context.Canceled) })
	go func() {
		_, err := io.Copy(w, in.Reader)
		w.CloseWithError(err)
	}()
	return &decodeInput{r, ctx, out}, true, nil
}

func (in *decodeInput) Read(b []byte) (int, error) {
	if err := errors.Join(in.ctx.Err(), in.out.Flush()); err != nil {
		return 0, err
	}
	return in.Reader.Read(b)
}
