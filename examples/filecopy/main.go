// Filecopy copies one file to another process, and draws a progress bar.
//
//	filecopy recv HOST:PORT FILE
//	filecopy send HOST:PORT FILE
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"slices"
	"strings"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

func main() {
	log.SetFlags(0)
	if err := run(context.Background(), os.Args[1:], os.Stderr); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, args []string, bar io.Writer) error {
	if len(args) != 3 || args[0] != "send" && args[0] != "recv" {
		return errors.New("usage: filecopy send|recv HOST:PORT FILE")
	}
	sending, local, mode := args[0] == "send", args[1], os.O_WRONLY|os.O_CREATE|os.O_EXCL
	if sending {
		local, mode = "", os.O_RDONLY
	}
	ep, err := rxd.Listen(local)
	if err != nil {
		return err
	}
	defer ep.Close()
	f, err := os.OpenFile(args[2], mode, 0o666)
	if err != nil {
		return err
	}
	defer f.Close()

	if sending {
		err = send(ctx, ep, args[1], f, bar)
	} else {
		err = receive(ctx, ep, f)
	}
	if err != nil {
		return err
	}
	return ep.Shutdown(ctx)
}

// A file travels as an empty message whose Data is its size, and then its
// chunks. The receiver answers with an empty message once the file is on disk.
const (
	chunkSize = 1 << 20
	window    = 4 // chunks in flight
)

func send(ctx context.Context, ep *rxd.Endpoint, target string, f *os.File, bar io.Writer) error {
	to, err := ep.AV().Resolve(ctx, target)
	if err != nil {
		return err
	}
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", f.Name())
	}
	size := info.Size()
	if _, err := ep.Do(ctx, rxd.Op{Kind: rxd.OpSend, Peer: to, Flags: rxd.HasData, Data: uint64(size)}); err != nil {
		return err
	}

	// Each completion gives a buffer back, which a later chunk then uses.
	free := slices.Collect(slices.Chunk(make([]byte, window*chunkSize), chunkSize))
	var posted, done int64
	for entry := make([]cq.Entry, 1); done < size; {
		for ; len(free) > 0 && posted < size; free = free[1:] {
			buf := free[0][:min(chunkSize, size-posted)]
			if _, err := io.ReadFull(f, buf); err != nil {
				return err
			}
			if _, err := ep.Post(rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: buf, Context: buf}); err != nil {
				return err
			}
			posted += int64(len(buf))
		}
		if _, err := ep.TxCQ().Wait(ctx, entry); err != nil {
			return err
		}
		if err := entry[0].Err; err != nil {
			return err
		}
		free = append(free, entry[0].Context.([]byte))
		done += int64(entry[0].Len)
		fmt.Fprintf(bar, "\r[%-40s] %3d%%", strings.Repeat("#", int(40*done/size)), 100*done/size)
	}
	fmt.Fprintln(bar)
	// Wait for the receiver's word that the file is on disk.
	_, err = ep.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Peer: to})
	return err
}

func receive(ctx context.Context, ep *rxd.Endpoint, f *os.File) error {
	first, err := ep.Do(ctx, rxd.Op{Kind: rxd.OpRecv})
	if err != nil {
		return err
	}
	for got, buf := uint64(0), make([]byte, chunkSize); got < first.Data; {
		// Naming the sender keeps others out, and fails the receive if it dies.
		chunk, err := ep.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Peer: first.Peer, Buf: buf})
		if err != nil {
			return err
		}
		if _, err := f.Write(chunk.Buf); err != nil {
			return err
		}
		got += uint64(chunk.Len)
	}
	if err := f.Sync(); err != nil {
		return err
	}
	return ep.Send(ctx, first.Peer, nil)
}
