package decode

import (
	"bufio"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
)

const (
	keyLabel = "RXD_TRAFFIC_KEY"

	// A capture may begin long after its session, so a packet that does not
	// open is tried with this many later keys. A session gets only a few such
	// searches in a row, since a wrong key makes every one of them fail.
	maxPhases   = 1024
	maxSearches = 4
)

// A KeyLog decrypts packets with the keys that an endpoint logged.
type KeyLog struct {
	// Rest is where the log reads on, if a session has no key. That keeps it up
	// with a running endpoint.
	Rest *bufio.Reader

	pending string // read, but not yet a whole line
	line    int
	first   map[uint64][wire.KeyLen]byte
	active  container.Recent[uint64, *keyChain]
}

// A keyChain follows the keys of one direction of a session.
type keyChain struct {
	key, prev *wire.Key // the same at first
	phase     bool      // of key
	searches  int       // that have failed in a row
}

// ReadKeyLog reads r to its end, and makes it the log's Rest.
func ReadKeyLog(r io.Reader) (*KeyLog, error) {
	k := &KeyLog{Rest: bufio.NewReader(r), first: make(map[uint64][wire.KeyLen]byte), active: container.Recent[uint64, *keyChain]{Limit: 2048}}
	if err := k.readMore(); err != nil {
		return nil, err
	}
	// An editor may have left the last line without an end, or an endpoint may
	// be in the middle of it.
	if err := k.parse(k.pending); err != nil && len(k.first) == 0 {
		return nil, err
	}
	return k, nil
}

func (k *KeyLog) readMore() error {
	for {
		part, err := k.Rest.ReadSlice('\n')
		line := k.pending + string(part)
		switch {
		case errors.Is(err, io.EOF):
			k.pending = line
			return nil
		case errors.Is(err, bufio.ErrBufferFull):
			err = k.badLine()
		case err == nil:
			err = k.parse(line)
		}
		k.pending, k.line = "", k.line+1
		if err != nil {
			return err
		}
	}
}

// badLine does not quote the line, which may be a secret.
func (k *KeyLog) badLine() error {
	return fmt.Errorf("line %d is not %s, 16 hex digits and 64 hex digits (a key log is written by an endpoint, and is not the secret file)", k.line+1, keyLabel)
}

func (k *KeyLog) parse(line string) error {
	f := strings.Fields(strings.TrimPrefix(line, "\ufeff"))
	if len(f) == 0 || f[0][0] == '#' || len(f) == 3 && f[0] != keyLabel { // TLS may share the file
		return nil
	}
	if len(f) != 3 {
		return k.badLine()
	}
	session, err := strconv.ParseUint(f[1], 16, 64)
	key, keyErr := hex.DecodeString(f[2])
	if err != nil || keyErr != nil || len(key) != wire.KeyLen {
		return k.badLine()
	}
	k.first[session] = [wire.KeyLen]byte(key)
	return nil
}

// chain returns the keys of a session, or nil. A nil log has none.
func (k *KeyLog) chain(session uint64) *keyChain {
	if k == nil {
		return nil
	}
	if c, ok := k.active.Get(session); ok {
		return c
	}
	if _, ok := k.first[session]; !ok {
		_ = k.readMore() // a bad line now costs only its own session, which is reported as having no key
	}
	key, ok := k.first[session]
	if !ok {
		return nil
	}
	first := wire.NewKey(key)
	c := &keyChain{key: first, prev: first}
	k.active.Put(session, c)
	return c
}

// open returns the plaintext body of a packet, in dst's memory if it fits.
func (c *keyChain) open(dst []byte, h *wire.Header, packet []byte) ([]byte, bool) {
	phases := 1
	if c.searches < maxSearches {
		c.searches++
		phases = maxPhases
	}
	for try := *c; phases >= 0; phases-- {
		key := try.key
		if h.KeyPhase != try.phase {
			key = try.prev
		}
		if body, ok := key.Open(dst[:0], h, packet); ok {
			*c = keyChain{key: try.key, prev: try.prev, phase: try.phase}
			return body, true
		}
		try = keyChain{key: try.key.Next(), prev: try.key, phase: !try.phase}
	}
	return nil, false
}
