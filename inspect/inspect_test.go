package inspect_test

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/inspect"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/stream"
)

func get(query string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	inspect.Handler().ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/"+query, nil))
	return w
}

// awaitStream returns the first stream in the JSON that passes a test, with its session.
func awaitStream(t *testing.T, passes func(observe.Stream) bool) (session observe.Session, found observe.Stream) {
	rxdtest.Eventually(t, "the stream is listed", func() bool {
		var page struct{ Sessions []observe.Session }
		rxdtest.Must(t, json.Unmarshal(get("?format=json").Body.Bytes(), &page))
		for _, session = range page.Sessions {
			for _, found = range session.Streams {
				if passes(found) {
					return true
				}
			}
		}
		return false
	})
	return session, found
}

func TestConnectionThatWaitsForItsReader(t *testing.T) {
	l, err := stream.Listen("127.0.0.1:0")
	rxdtest.Must(t, err)
	defer l.Close()
	client, err := stream.Dial(rxdtest.Context(t), l.Addr().String())
	rxdtest.Must(t, err)
	defer client.Close()
	server, err := l.Accept()
	rxdtest.Must(t, err)
	defer server.Close()
	go func() { _, _ = client.Write(make([]byte, 1<<20)) }()

	session, writer := awaitStream(t, func(s observe.Stream) bool { return s.Limit == "reader" })
	if writer.Local.String() != client.LocalAddr().String() || writer.Window != 0 || session.RTT <= 0 || session.Window == 0 || session.Service != "stream" {
		t.Errorf("got %+v", session)
	}
	awaitStream(t, func(s observe.Stream) bool {
		return s.Side == "server" && s.Unread == writer.Sent && s.Remote == writer.Local
	})
	table := get("").Body.String()
	t.Log("\n" + table)
	if !regexp.MustCompile(`\n  connection +open +reader .* client ` + client.LocalAddr().String()).MatchString(table) {
		t.Error("the table lacks it")
	}
}

func TestRunningCallWithAnAwkwardName(t *testing.T) {
	const method = "<script>\x1b[2J\n\t\u202e"
	var nodes [2]*rpc.Node
	for i := range nodes {
		var err error
		nodes[i], err = rpc.Open(rxd.Config{Addr: "127.0.0.1:0"})
		rxdtest.Must(t, err)
		defer nodes[i].Close()
	}
	nodes[1].Handle(method, func(ctx context.Context, _ *rpc.Request) ([]byte, error) {
		<-ctx.Done()
		return nil, nil
	})
	go func() {
		_, _ = nodes[0].Call(t.Context(), rxdtest.Handle(t, nodes[0].Endpoint(), nodes[1].Endpoint()), method, nil, nil)
	}()
	for _, side := range observe.Sides {
		awaitStream(t, func(s observe.Stream) bool {
			return s.Side == side && s.Method == method && s.Limit == "handler" && s.Age > 0
		})
	}
	page := get("")
	table := page.Body.String()
	t.Log("\n" + table)
	if strings.Count(table, `"<script>\x1b[2J\n\t\u202e"`) != 2 || strings.ContainsAny(table, "\x1b\t\u202e") {
		t.Error("the name is not quoted")
	}
	if h := page.Header(); !strings.HasPrefix(h.Get("Content-Type"), "text/plain") || h.Get("X-Content-Type-Options") != "nosniff" {
		t.Errorf("a browser may take it for markup: %v", h)
	}
}

func TestUnknownFormat(t *testing.T) {
	if page := get("?format=xml"); page.Code != http.StatusBadRequest || !strings.Contains(page.Body.String(), `"xml"`) {
		t.Errorf("got %d: %s", page.Code, page.Body)
	}
}

func TestDialThatIsOpeningShowsItsAddresses(t *testing.T) {
	silent, err := net.ListenPacket("udp", "127.0.0.1:0")
	rxdtest.Must(t, err)
	defer silent.Close()
	transport, err := stream.Open(rxd.Config{Addr: "127.0.0.1:0"})
	rxdtest.Must(t, err)
	defer transport.Close()
	go func() { _, _ = transport.Dial(t.Context(), silent.LocalAddr().String()) }()

	_, dial := awaitStream(t, func(s observe.Stream) bool { return s.State == observe.Opening })
	if dial.Local != transport.Endpoint().LocalAddr() || dial.Remote.String() != silent.LocalAddr().String() {
		t.Errorf("got %+v", dial)
	}
}
