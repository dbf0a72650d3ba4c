package stream_test

import (
	"bufio"
	"log"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/stream"
)

// The log goes over a connection of the very transport that has something to log.
func TestListenAndDialLogToTheDefaultLogger(t *testing.T) {
	sink, err := stream.Listen("127.0.0.1:0")
	rxdtest.Must(t, err)
	defer sink.Close()
	other, err := stream.Listen("127.0.0.1:0")
	rxdtest.Must(t, err)
	defer other.Close()
	out, err := stream.Dial(rxdtest.Context(t), sink.Addr().String())
	rxdtest.Must(t, err)
	defer out.Close()
	in, err := sink.Accept()
	rxdtest.Must(t, err)
	defer in.Close()

	defer log.SetFlags(log.Flags())
	defer log.SetOutput(log.Writer())
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(out, &slog.HandlerOptions{Level: slog.LevelDebug})))
	c, err := stream.Dial(rxdtest.Context(t), other.Addr().String())
	rxdtest.Must(t, err)
	defer c.Close()
	rxdtest.Must(t, in.SetReadDeadline(time.Now().Add(rxdtest.Patience)))
	for lines := bufio.NewScanner(in); !strings.Contains(lines.Text(), `session opened" peer=`+other.Addr().String()); {
		if !lines.Scan() {
			t.Fatal(lines.Err())
		}
	}
}
