package handshake

import (
	"bytes"
	"testing"

	"github.com/udpfab/udpfab/internal/wire/wiretest"
)

func TestGoldenHandshake(t *testing.T) {
	want := wiretest.Vectors(t, "../../../../internal/wire/testdata/vectors.txt")
	var counting [96]byte
	for i := range counting {
		counting[i] = byte(i)
	}
	secret, random := counting[:32], bytes.NewReader(counting[32:])
	prologue := Prologue(0x0807060504030201, 2, 3)

	hello, finish := WriteHello(secret, prologue, want["params"], random)
	payload, answer := ReadHello([][]byte{secret}, prologue, hello, random)
	if answer == nil {
		t.Fatal("the responder refused the Hello")
	}
	welcome, theirs := answer(payload)
	for _, forged := range [][]byte{nil, make([]byte, len(welcome)), welcome[:len(welcome)-1]} {
		if _, keys := finish(forged); keys != nil {
			t.Fatalf("the forged Welcome %x gave keys", forged)
		}
	}
	_, ours := finish(welcome)
	if ours == nil || ours.Send != theirs.Recv || ours.Recv != theirs.Send {
		t.Fatal("the two sides have different keys")
	}
	for name, got := range map[string][]byte{
		"noise-hello": hello, "noise-welcome": welcome, "noise-keys": append(ours.Send[:], ours.Recv[:]...),
	} {
		if !bytes.Equal(got, want[name]) {
			t.Errorf("%s is\n%x, want\n%x", name, got, want[name])
		}
	}
}
