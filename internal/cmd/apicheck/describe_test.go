package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/test/baseline"
)

const released = `package p
const C Kind = 1
type Kind uint8
type inner struct{ Promoted int }
type S struct { A int; inner; hidden int }
func (S) M(a int) {}
type I interface{ M(int) }
func F(a int, f func(b int)) {}
`

func describeSource(t *testing.T, source string) []string {
	t.Helper()
	fset := token.NewFileSet()
	file, err := parser.ParseFile(fset, "p.go", source, 0)
	if err != nil {
		t.Fatal(err)
	}
	pkg, err := new(types.Config).Check(module+"p", fset, []*ast.File{file}, nil)
	if err != nil {
		t.Fatal(err)
	}
	lines, err := describe(pkg)
	if err != nil {
		t.Fatal(err)
	}
	return lines
}

func TestChangesAreJudged(t *testing.T) {
	path := filepath.Join(t.TempDir(), "api.txt")
	if err := baseline.Write(path, describeSource(t, released)); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct{ from, to, want string }{
		{"a int, f func(b int)", "x int, y func(z int)", ""},
		{"hidden int", "other string", ""},
		{"A int", "A, B int", "new since"},
		{"func F", "func G() {}\nfunc F", "new since"},
		{"func F", "func f", "incompatible"},
		{"F(a int", "F(a uint", "incompatible"},
		{"= 1", "= 2", "incompatible"},
		{"uint8", "uint16", "incompatible"},
		{"Promoted", "promoted", "incompatible"},
		{"hidden int", "hidden []int", "incompatible"},
		{"(S) M", "(*S) M", "incompatible"},
		{"M(int) }", "M(int); N() }", "incompatible"},
	} {
		err := baseline.Check(path, describeSource(t, strings.Replace(released, c.from, c.to, 1)), "")
		if (err == nil) != (c.want == "") || err != nil && !strings.HasPrefix(err.Error(), c.want) {
			t.Errorf("from %q to %q: got %v, want %q", c.from, c.to, err, c.want)
		}
	}
}
