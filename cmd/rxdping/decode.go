package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/spf13/cobra"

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
		res.print(out)
	}
	writeErr = cmp.Or(writeErr, out.Flush())
	for _, w := range res.Warnings {
		warnf("%s", w)
	}
	return cmp.Or(writeErr, err)
}

func (f *decodeFlags) read(cmd *cobra.Command, paths []string, out *bufio.Writer) (res decodeResult, err error) {
	opts, err := f.filters(cmd.Context())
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
		opts.Keys.Rest = file // A running endpoint may append to it.
	}
	var files []pcap.File
	live := false
	for _, path := range paths {
		in, err := openDecodeInput(cmd, path, out)
		if err != nil {
			return res, err
		}
		defer in.Close()
		files = append(files, pcap.File{Name: in.name, Reader: in})
		live = live || in.live
	}
	d, err := decode.Merge(files, opts)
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
	if cmd.Context().Err() != nil && !live {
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

func (res *decodeResult) print(out *bufio.Writer) {
	for _, r := range res.flows {
		fmt.Fprintln(out, r)
	}
	last := decode.Count(res.Packets, "rxd packet") + " in " + decode.Count(uint64(len(res.flows)), "flow") + decodeRest(res.Totals)
	fmt.Fprint(out, decode.WrapText("", 2, last))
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
	s := ", among " + decode.Count(uint64(t.Frames), "frame")
	if t.Copies > 0 {
		s += "; " + decode.Count(t.Copies, "packet") + " seen again at another point"
	}
	if t.ICMP > 0 {
		s += "; " + decode.Count(t.ICMP, "ICMP error")
	}
	if t.Filtered > 0 {
		s += "; " + decode.Count(t.Filtered, "datagram") + " left out by --host or --port"
	}
	const shown = 6 // of the kinds of other traffic; JSON has them all
	var rest uint64
	for i, c := range t.Skipped {
		switch {
		case i == 0:
			s += "; skipped " + decode.Count(c.Frames, "frame") + " of " + c.What
		case i < shown:
			s += ", " + decode.Count(c.Frames, "frame") + " of " + c.What
		default:
			rest += c.Frames
		}
	}
	if rest > 0 {
		s += ", " + decode.Count(rest, "frame") + " of other kinds, which --json lists"
	}
	return s
}

func (f *decodeFlags) writePlot(flows []*flow.Report) error {
	var svg bytes.Buffer
	err := chart.Draw(&svg, flows)
	if err == nil {
		err = os.WriteFile(f.plot, svg.Bytes(), 0o666)
	}
	if err != nil {
		return fmt.Errorf("--plot: %w", err)
	}
	return nil
}
