// Bench runs udpfab beside the transports that it would replace, and prints each
// speed target with what was measured. README.md describes the method.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

func main() {
	testnet.Init()
	if err := run(os.Args[1:], os.Stdout); err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

// options say how long and how often a case runs.
type options struct {
	rounds   int
	duration time.Duration
	profiles string // a directory, or empty
}

func run(args []string, stdout io.Writer) error {
	all := regexp.MustCompile("")
	cases, contenders, opts := all, all, options{}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.Usage = func() {
		fmt.Fprint(flags.Output(), "Usage: go run . [flags]\n       go run . [flags] RESULTS.json...  (report on earlier runs)\n")
		flags.PrintDefaults()
	}
	flags.Func("run", "run the cases whose whole name, or group, matches this `regexp`", wholeMatch(&cases))
	flags.Func("only", "run the contenders whose whole name matches this `regexp`", wholeMatch(&contenders))
	flags.IntVar(&opts.rounds, "rounds", 5, "runs of each contender, taken in turn")
	flags.DurationVar(&opts.duration, "duration", time.Second, "measured time of one run; slow cases take a multiple")
	flags.StringVar(&opts.profiles, "cpuprofile", "", "write CPU profiles of udpfab's processes to this `directory`")
	list := flags.Bool("list", false, "list each case after its group, with its contenders")
	jsonPath := flags.String("json", "", "write every measurement to this `file`")
	svgPath := flags.String("svg", "", "draw a chart in this `file`")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if opts.rounds < 1 || opts.duration <= 0 {
		return errors.New("-rounds and -duration must be positive")
	}
	var chosen []benchCase
	for _, c := range allCases() {
		c.contenders = slices.DeleteFunc(slices.Clone(c.contenders), func(k contender) bool { return !contenders.MatchString(k.name) })
		if len(c.contenders) > 0 && (cases.MatchString(c.name) || cases.MatchString(c.group)) {
			chosen = append(chosen, c)
		}
	}
	if len(chosen) == 0 {
		return errors.New("-run and -only match nothing; -list shows the names")
	}
	if *list {
		for _, c := range chosen {
			fmt.Fprintln(stdout, c.group, c.name, c.contenders)
		}
		return nil
	}
	if opts.profiles != "" {
		if err := os.MkdirAll(opts.profiles, 0o777); err != nil {
			return err
		}
	}

	res, err := loadResults(flags.Args(), chosen)
	if err != nil {
		return err
	}
	for _, c := range res.Cases {
		printCase(stdout, c)
	}
	if flags.NArg() == 0 {
		res.Machine = describeMachine()
		fmt.Fprintln(stdout, res.Machine)
		for _, c := range chosen {
			res.Cases = append(res.Cases, runCase(c, opts))
			printCase(stdout, res.Cases[len(res.Cases)-1])
		}
	}
	return errors.Join(writeFile(*jsonPath, res, writeJSON), writeFile(*svgPath, res, writeChart), res.failures())
}

func wholeMatch(re **regexp.Regexp) func(string) error {
	return func(s string) (err error) {
		*re, err = regexp.Compile("^(?:" + s + ")$")
		return err
	}
}

// loadResults merges the chosen cases of earlier runs. A later file's case
// replaces an earlier one's.
func loadResults(paths []string, chosen []benchCase) (*results, error) {
	merged, byName := new(results), make(map[string]caseResult)
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		var res results
		if err := json.Unmarshal(data, &res); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		if len(res.Cases) == 0 {
			return nil, fmt.Errorf("%s holds no results", path)
		}
		if merged.Machine != "" && merged.Machine != res.Machine {
			return nil, fmt.Errorf("%s was measured on %q, not on %q", path, res.Machine, merged.Machine)
		}
		merged.Machine = res.Machine
		for _, c := range res.Cases {
			byName[c.Name] = c
		}
	}
	for _, c := range chosen {
		if res, ok := byName[c.name]; ok {
			merged.Cases = append(merged.Cases, res)
		}
	}
	return merged, nil
}

func writeFile(path string, res *results, write func(io.Writer, *results) error) error {
	if path == "" {
		return nil
	}
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(write(f, res), f.Close())
}

func writeJSON(w io.Writer, res *results) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	return enc.Encode(res)
}
