package main

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"strings"
	"unicode"

	encoding "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxTextFile is several times the size of a system's bundle of authorities.
const maxTextFile = 4 << 20

// asUTF8 returns a file's text, going by its byte-order mark if it has one.
func asUTF8(r io.Reader) io.Reader {
	return transform.NewReader(r, encoding.BOMOverride(transform.Nop))
}

// parseText gives parse the lines of a file that a person has saved. It drops the
// invisible characters that editors add.
func parseText[T any](r io.Reader, parse func(lines []string) (T, error)) (result T, err error) {
	b, err := io.ReadAll(io.LimitReader(asUTF8(r), maxTextFile+1))
	if err != nil {
		return result, err
	}
	if len(b) > maxTextFile {
		return result, fmt.Errorf("it is over the limit of %s", sizeText(maxTextFile))
	}
	text := strings.Map(func(r rune) rune {
		if r == 0 || unicode.Is(unicode.Cf, r) {
			return -1
		}
		return r
	}, string(b))
	return parse(strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), "\n"))
}

// parseFile gives the lines of a file to parse, and adds the file's name to an error.
func parseFile[T any](path string, parse func(lines []string) (T, error)) (result T, err error) {
	f, err := os.Open(path)
	if err != nil {
		return result, err
	}
	defer f.Close()
	result, err = parseText(f, parse)
	if err != nil {
		return result, fmt.Errorf("%s: %w", path, err)
	}
	return result, nil
}

// isShared reports whether other users have rights to a regular file. Windows
// reports the same permission bits for every file.
func isShared(info fs.FileInfo) bool {
	return runtime.GOOS != "windows" && info.Mode().IsRegular() && info.Mode()&0o066 != 0
}

func warnIfShared(out *printer, path string) {
	if info, err := os.Stat(path); err == nil && isShared(info) {
		out.warnf("other users can read or change %s; run: chmod 600 %[1]s", path)
	}
}

// makePrivate takes away the rights of other users, before secrets are written to f.
func makePrivate(f *os.File) error {
	info, err := f.Stat()
	if err == nil && isShared(info) {
		err = f.Chmod(0o600)
	}
	if err != nil {
		return fmt.Errorf("other users could read the file: %w", err)
	}
	return nil
}

// createPrivate opens a private file for appending, unless it is one of those to spare.
func createPrivate(path string, spare []string) (*os.File, error) {
	if isAnyOf(path, spare) {
		return nil, fmt.Errorf("%s holds secrets or keys, and would be overwritten", path)
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	if err := makePrivate(f); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// isAnyOf reports whether path names the same regular file as one of the others.
func isAnyOf(path string, others []string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && slices.ContainsFunc(others, func(name string) bool {
		other, err := os.Stat(name)
		return err == nil && os.SameFile(info, other)
	})
}
