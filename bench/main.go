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
	flags.Func("run", "run the cases whose whole name, or group, matches this `regexp`", wholeMatch(&cases))
	flags.Func("only", "run the contenders whose whole name matches this `regexp`", wholeMatch(&contenders))
	flags.IntVar(&opts.rounds, "rounds", 5, "runs of each contender, taken in turn")
	flags.DurationVar(&opts.duration, "duration", time.Second, "measured time of one run; slow cases take a multiple")
	flags.StringVar(&opts.profiles, "cpuprofile", "", "write CPU profiles of udpfab's processes to this `directory`")
	list := flags.Bool("list", false, "list each case after its group, with its contenders")
	jsonPath := flags.String("json", "", "write every measurement to this `file`")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flags.Arg(0))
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

	res := results{Machine: describeMachine()}
	fmt.Fprintln(stdout, res.Machine)
	for _, c := range chosen {
		res.Cases = append(res.Cases, runCase(c, opts))
		printCase(stdout, res.Cases[len(res.Cases)-1])
	}
	if *jsonPath == "" {
		return res.failures()
	}
	text, err := json.MarshalIndent(res, "", "  ")
	return errors.Join(err, os.WriteFile(*jsonPath, text, 0o666), res.failures())
}

func wholeMatch(re **regexp.Regexp) func(string) error {
	return func(s string) (err error) {
		*re, err = regexp.Compile("^(?:" + s + ")$")
		return err
	}
}
