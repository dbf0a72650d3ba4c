// Apicheck compares the module's exported API with a baseline file. Run it as .ci/api.
package main

import (
	"bytes"
	"encoding/json"
	"flag"
	"go/importer"
	"go/token"
	"io"
	"log"
	"os"
	"os/exec"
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
	log.SetFlags(0)
	log.SetPrefix("api: ")
	var lines []string
	for _, p := range goList("-json=ImportPath,Name,Export", "-export", module+"...") {
		if p.public() {
			open := func(string) (io.ReadCloser, error) { return os.Open(p.Export) }
			pkg := must(importer.ForCompiler(token.NewFileSet(), "gc", open).Import(p.ImportPath))
			lines = append(lines, must(describe(pkg))...)
		}
	}
	if *write {
		check(baseline.Write(baselineFile, lines))
	}
	check(baseline.Check(baselineFile, lines, ".ci/api -w"))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// A listed is what "go list" says of a package.
type listed struct {
	ImportPath, Name, Export string
	Imports, Deps            []string
}

// public reports whether another module can import the package.
func (p listed) public() bool {
	return strings.HasPrefix(p.ImportPath, module) && p.Name != "main" && !isInternal(p.ImportPath)
}

func isInternal(path string) bool { return strings.Contains(path+"/", "/internal/") }

func goList(args ...string) (all []listed) {
	cmd := exec.Command("go", append([]string{"list"}, args...)...)
	cmd.Stderr = os.Stderr // It names the cause of a failure.
	for dec := json.NewDecoder(bytes.NewReader(must(cmd.Output()))); dec.More(); {
		var p listed
		check(dec.Decode(&p))
		all = append(all, p)
	}
	return all
}
