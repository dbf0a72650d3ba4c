package testnet

import (
	"errors"
	"fmt"
	"slices"
)

// Skipped is the error of a [Run] that the machine lacks something for.
type Skipped string

func (s Skipped) Error() string { return string(s) }

// Run stands in for a test, in a program that is not one. It calls f and then the
// cleanups, and returns what was given to Fatalf or Skipf.
func Run(f func(TB)) error {
	r := new(runner)
	err := attempt(func() { f(r) })
	for _, cleanup := range slices.Backward(r.cleanups) {
		err = errors.Join(err, attempt(cleanup))
	}
	return err
}

// A runner fails by panicking as far as attempt.
type runner struct{ cleanups []func() }

type abort struct{ error }

func (r *runner) Helper()                           {}
func (r *runner) Cleanup(f func())                  { r.cleanups = append(r.cleanups, f) }
func (r *runner) Fatalf(format string, args ...any) { panic(abort{fmt.Errorf(format, args...)}) }
func (r *runner) Skipf(format string, args ...any) {
	panic(abort{Skipped(fmt.Sprintf(format, args...))})
}

func attempt(f func()) (err error) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case abort:
			err = r.error
		default:
			panic(r)
		}
	}()
	f()
	return nil
}
