package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/udpfab/udpfab/cmd/rxdping/internal/diag"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/decode/flow"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
)

var rewrite = flag.Bool("w", false, "rewrite testdata/promises.txt instead of checking it")

// TestPromises holds on to the flags and JSON keys that scripts may use.
func TestPromises(t *testing.T) {
	var p promises
	p.addFlags(rootCommand(newPrinter(io.Discard, io.Discard)))
	for kind, fields := range map[string]any{
		"summary": summaryJSON{}, "start": startJSON{}, "reply": replyJSON{}, "lost": lostJSON{},
		"latency": latencyJSON{}, "interval": diag.Span{}, "stream": diag.Span{}, "listening": listeningJSON{},
		"test": diag.Served{}, "interface": interfaceJSON{}, "pingpong": pingpongJSON{},
		"host": hostJSON{}, "mesh": meshRow{}, "mesh_request": diag.MeshServed{}, "refused": diag.Refusal{},
	} {
		p.addType("json "+kind, reflect.TypeFor[stampJSON]())
		p.addType("json "+kind, reflect.TypeOf(fields))
	}

	// Decode builds its objects as it goes, so a sample of every packet stands in for a type.
	p.addType("json decode flow.directions[]", reflect.TypeFor[flow.Direction]())
	sample := decodeTempFile(t, "sample.pcap", dt.File(dt.Sample()))
	for _, command := range []string{"decode --json", "decode --json --summary"} {
		for line := range strings.Lines(invoke(t, command, sample).want(0).stdout) {
			var o map[string]any
			if err := json.Unmarshal([]byte(line), &o); err != nil {
				t.Fatal(err)
			}
			p.addValue(fmt.Sprint("json decode ", o["type"]), o)
		}
	}

	const path = "testdata/promises.txt"
	slices.Sort(p)
	now := strings.Join(slices.Compact(p), "\n") + "\n"
	if *rewrite {
		rxdtest.Must(t, os.WriteFile(path, []byte(now), 0o666))
	}
	promised, err := os.ReadFile(path)
	rxdtest.Must(t, err)
	if diff := cmp.Diff(strings.ReplaceAll(string(promised), "\r", ""), now); diff != "" {
		t.Errorf("lines marked - are broken promises; run with -w to promise those marked +:\n%s", diff)
	}
}

type promises []string

func (p *promises) add(words ...string) { *p = append(*p, strings.Join(words, " ")) }

func (p *promises) addFlags(cmd *cobra.Command) {
	p.add("command", cmd.CommandPath())
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		takes := "value"
		if f.NoOptDefVal != "" {
			takes = "switch"
		}
		p.add("flag", cmd.CommandPath(), "--"+f.Name, takes)
		if f.Shorthand != "" {
			p.add("flag", cmd.CommandPath(), "-"+f.Shorthand, "is", "--"+f.Name)
		}
	})
	for _, sub := range cmd.Commands() {
		p.addFlags(sub)
	}
}

// addType adds every key that encoding/json can write for t, with its JSON type.
func (p *promises) addType(path string, t reflect.Type) {
	switch t.Kind() {
	case reflect.Pointer:
		p.addType(path, t.Elem())
	case reflect.Slice:
		p.addType(path+"[]", t.Elem())
	case reflect.Map:
		p.addType(path+".*", t.Elem())
	case reflect.Struct:
		tagged := false
		for f := range t.Fields() {
			switch key, _, _ := strings.Cut(f.Tag.Get("json"), ","); {
			case key != "" && key != "-":
				tagged = true
				p.addType(path+"."+key, f.Type)
			case f.Anonymous:
				tagged = true
				p.addType(path, f.Type)
			}
		}
		if !tagged {
			p.addZero(path, t)
		}
	default:
		p.addZero(path, t)
	}
}

// addZero asks encoding/json what t becomes, since t may marshal itself.
func (p *promises) addZero(path string, t reflect.Type) {
	var v any
	if b, err := json.Marshal(reflect.New(t).Interface()); err != nil || json.Unmarshal(b, &v) != nil {
		panic(fmt.Sprintf("%s does not encode: %v", path, err))
	}
	p.addValue(path, v)
}

func (p *promises) addValue(path string, v any) {
	switch v := v.(type) {
	case map[string]any:
		for key, field := range v {
			p.addValue(path+"."+key, field)
		}
	case []any:
		for _, element := range v {
			p.addValue(path+"[]", element)
		}
	case float64:
		p.add(path, "number")
	default:
		p.add(path, fmt.Sprintf("%T", v))
	}
}
