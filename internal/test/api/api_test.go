// Package api_test checks what the public packages show and link.
package api_test

import (
	"bytes"
	"encoding/json"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
)

const module = "github.com/udpfab/udpfab/"

// A listed is what "go list" says of a package.
type listed struct {
	ImportPath, Name, Export string
	Imports, Deps            []string
}

// public reports whether another module can import the package.
func (p listed) public() bool { return p.Name != "main" && !isInternal(p.ImportPath) }

func isInternal(path string) bool { return strings.Contains(path+"/", "/internal/") }

func goList(t *testing.T, args ...string) (all []listed) {
	cmd := exec.Command("go", append([]string{"list"}, args...)...)
	cmd.Stderr = os.Stderr // It names the cause of a failure.
	out, err := cmd.Output()
	rxdtest.Must(t, err)
	for dec := json.NewDecoder(bytes.NewReader(out)); dec.More(); {
		var p listed
		rxdtest.Must(t, dec.Decode(&p))
		all = append(all, p)
	}
	return all
}

// Users could reach an internal type, and no check would hold it still.
func TestNoInternalTypeIsExposed(t *testing.T) {
	seen := 0
	var look func(types.Object)
	look = func(obj types.Object) {
		if !obj.Exported() {
			return
		}
		seen++
		typ := types.Unalias(obj.Type())
		if strings.Contains(typ.String(), "/internal/") {
			t.Errorf("%s exposes %v", obj, typ)
		}
		if _, isType := obj.(*types.TypeName); !isType {
			return
		}
		if s, ok := typ.Underlying().(*types.Struct); ok {
			for field := range s.Fields() {
				look(field)
			}
		}
		if !types.IsInterface(typ) {
			typ = types.NewPointer(typ)
		}
		for method := range types.NewMethodSet(typ).Methods() {
			look(method.Obj())
		}
	}
	for _, p := range goList(t, "-json=ImportPath,Name", module+"...") {
		if !p.public() {
			continue
		}
		open := func(string) (io.ReadCloser, error) {
			return os.Open(goList(t, "-json=Export", "-export", p.ImportPath)[0].Export)
		}
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", open).Import(p.ImportPath)
		rxdtest.Must(t, err)
		for _, name := range pkg.Scope().Names() {
			look(pkg.Scope().Lookup(name))
		}
	}
	if seen < 500 {
		t.Errorf("found only %d exported names", seen)
	}
}
