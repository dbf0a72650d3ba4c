// Apicheck compares the module's exported API with a baseline file. Run it as .ci/api.
package main

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/udpfab/udpfab/internal/test/baseline"
)

const (
	module       = "github.com/udpfab/udpfab/"
	baselineFile = ".ci/api.txt"
)

func main() {
	write := flag.Bool("w", false, "rewrite "+baselineFile+" instead of checking it")
	flag.Parse()
	if err := run(*write); err != nil {
		fmt.Fprintln(os.Stderr, "api:", err)
		os.Exit(1)
	}
}

func run(write bool) error {
	lines, err := moduleAPI()
	if err != nil {
		return err
	}
	if write {
		return baseline.Write(baselineFile, lines)
	}
	return baseline.Check(baselineFile, lines, ".ci/api -w")
}

// A listed is what "go list" says of a package.
type listed struct {
	ImportPath, Name, Export string
	Imports, Deps            []string
}

func (p listed) public() bool {
	return strings.HasPrefix(p.ImportPath, module) && p.Name != "main" && !isInternal(p.ImportPath)
}

func isInternal(path string) bool { return strings.Contains(path+"/", "/internal/") }

func goList(args ...string) ([]listed, error) {
	cmd := exec.Command("go", append([]string{"list"}, args...)...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go list: %w", err)
	}
	var all []listed
	for dec := json.NewDecoder(bytes.NewReader(out)); dec.More(); {
		var p listed
		if err := dec.Decode(&p); err != nil {
			return nil, fmt.Errorf("go list: %w", err)
		}
		all = append(all, p)
	}
	return all, nil
}

// moduleAPI describes every package that another module can import.
func moduleAPI() (lines []string, err error) {
	all, err := goList("-json=ImportPath,Name,Export", "-export", module+"...")
	if err != nil {
		return nil, err
	}
	for _, p := range slices.DeleteFunc(all, func(p listed) bool { return !p.public() }) {
		open := func(string) (io.ReadCloser, error) { return os.Open(p.Export) }
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", open).Import(p.ImportPath)
		if err != nil {
			return nil, err
		}
		more, err := describe(pkg)
		if err != nil {
			return nil, err
		}
		lines = append(lines, more...)
	}
	return lines, nil
}
