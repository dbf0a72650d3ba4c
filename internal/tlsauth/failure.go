package tlsauth

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
)

// A Kind is a class of failure. Its value is the key under which rxd counts it.
type Kind string

// The kinds. All but the last three are about the peer's certificate.
const (
	UnknownAuthority Kind = "unknown_authority"
	Expired          Kind = "expired_certificate"
	WrongName        Kind = "wrong_name"
	NoCertificate    Kind = "no_certificate"
	BadCertificate   Kind = "bad_certificate"
	OursRefused      Kind = "certificate_refused"
	TimedOut         Kind = "handshake_timeout"
	Other            Kind = "tls_failed"
)

// A Failure is why a handshake or a check did not pass.
type Failure struct {
	Kind  Kind
	Text  string // about the peer, which it calls "it"; all printable
	Cause error  // from crypto/tls or a callback; may be nil
}

// Fail returns a Failure that has no Cause.
func Fail(kind Kind, format string, args ...any) *Failure {
	return &Failure{Kind: kind, Text: fmt.Sprintf(format, args...)}
}

func (f *Failure) Error() string { return f.Text }
func (f *Failure) Unwrap() error { return f.Cause }

// A verdict is an error from one of the Config's verifying callbacks.
type verdict struct{ error }

func (v verdict) Unwrap() error { return v.error }

func asVerdict(err error) error {
	if err == nil {
		return nil
	}
	return verdict{err}
}

// alerts are what a peer can tell us of the certificates, by their numbers in RFC 8446.
var alerts = map[tls.AlertError]Failure{
	42:  {Kind: OursRefused, Text: "it turned down this endpoint's certificate"},
	45:  {Kind: OursRefused, Text: "it says that this endpoint's certificate has expired or is not yet valid"},
	48:  {Kind: OursRefused, Text: "it does not trust the authority of this endpoint's certificate"},
	112: {Kind: NoCertificate, Text: "it has no certificate to show"}, // crypto/tls calls that an unrecognized name
	116: {Kind: OursRefused, Text: "it requires a certificate, and Config.TLS gave none from Certificates or GetClientCertificate"},
}

func explain(err error) *Failure {
	kind, text := classify(err)
	return &Failure{Kind: kind, Text: text + " (" + printable(err.Error()) + ")", Cause: err}
}

func classify(err error) (Kind, string) {
	invalid, _ := errors.AsType[x509.CertificateInvalidError](err)
	switch {
	case errors.As(err, new(x509.UnknownAuthorityError)):
		return UnknownAuthority, "its certificate is from an authority that this endpoint does not trust"
	case errors.Is(err, errSystemAuthority):
		return UnknownAuthority, "its certificate is from an authority that this endpoint does not trust for clients"
	case errors.As(err, new(x509.HostnameError)):
		return WrongName, "its certificate is for another name"
	case invalid.Reason == x509.Expired:
		return Expired, "its certificate has expired or is not yet valid"
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return BadCertificate, "its certificate is not valid"
	case errors.As(err, new(verdict)):
		return BadCertificate, "a callback of Config.TLS turned down its certificate"
	}
	// crypto/tls exports no value for the errors below, so their text is all there is.
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" {
		for alert, f := range alerts {
			if alert.Error() == op.Err.Error() {
				return f.Kind, f.Text
			}
		}
		return Other, "it ended the TLS handshake, and its log says why"
	}
	switch err.Error() {
	case "tls: client didn't provide a certificate":
		return NoCertificate, "it showed no certificate"
	case "tls: no certificates configured":
		return Other, "Config.TLS gave no certificate from Certificates or GetCertificate"
	}
	return Other, "the TLS handshake failed"
}

// maxText bounds an error's text, which may list all the names in a certificate.
const maxText = 512

// printable escapes what a peer could use to drive a terminal or forge a line of a log.
func printable(s string) string {
	if len(s) > maxText {
		s = s[:maxText] + "..."
	}
	quoted := strconv.Quote(s)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}
