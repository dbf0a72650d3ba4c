// Package wiretest reads the golden examples of the native protocol.
package wiretest

import (
	"encoding/hex"
	"os"
	"strings"
	"testing"
)

// Vectors returns the examples in a file such as testdata/vectors.txt, by name.
func Vectors(t testing.TB, path string) map[string][]byte {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	vectors, name := make(map[string][]byte), ""
	for line := range strings.Lines(string(text)) {
		line, _, _ = strings.Cut(line, "#")
		for _, field := range strings.Fields(line) {
			if next, ok := strings.CutSuffix(field, ":"); ok {
				name = next
				continue
			}
			vectors[name], err = hex.AppendDecode(vectors[name], []byte(field))
			if err != nil {
				t.Fatalf("%s: %s: %v", path, name, err)
			}
		}
	}
	return vectors
}
