package main

import "testing"

func TestTheDirectionOfTheData(t *testing.T) {
	t.Parallel()
	addr := serveLoopback(t)
	for how, from := range map[string]string{
		"--op send": "client", "--op read": "server", "-R --op send": "server", "-R --op write": "server", "-R --op read": "client",
	} {
		invoke(t, "bw -n 64k", how, addr).want(0, "data from the "+from)
		// The end that sends the data sends far more packets than the one that acks it.
		o := invoke(t, "bw -n 1M --json", how, addr).want(0)
		s := o.summary()
		clientSent := object(s["paths"].([]any)[0].(map[string]any)).number("bytes_sent")
		if o.objects("stream")[0]["data_from"] != from || (clientSent >= 1<<20) != (from == "client") {
			o.fail("want the data from the %s", from)
		}
	}
}

func TestAFixedAmount(t *testing.T) {
	t.Parallel()
	addr, wait := background(t, "serve 127.0.0.1:0")
	for how, bytes := range map[string]float64{
		"-n 3M": 3 << 20, "-n 1000": 1000, "-n 10k -s 4k": 12 << 10, "-n 4M -P 4": 4 << 20, "-n 2M -R": 2 << 20,
		"-n 1M -s 64k --bidir --op write --verify": 2 << 20, "-n 1M -s 64k -R --op read": 1 << 20,
		"-n 800 -R --op atomic": 800, "-n 8k -s 1k --dgram": 8 << 10, "-n 64k -b 10M -R -P 2": 64 << 10,
	} {
		if o := invoke(t, "bw --json", how, addr).want(0); o.summary()["bytes"] != bytes {
			o.fail("want %v bytes", bytes)
		}
	}
	ports := make(map[any]bool)
	for _, test := range wait(true).objects("test") {
		ports[test["peer"]] = true
	}
	if len(ports) < 12 { // 13 were used, and the system may give one out twice
		t.Errorf("the server saw only the ports %v", ports)
	}
}

func TestOneOperationShowsNoLimit(t *testing.T) {
	t.Parallel()
	addr := serveLoopback(t)
	for _, how := range []string{"--dgram", "--op send", "--op read", "-R", "--bidir"} {
		o := invoke(t, "rate -n 64 --json", how, addr).want(0)
		if s := o.summary("received"); s["limited_by"] != nil && s["outage_s"] == 0.0 {
			o.fail("it names a cause")
		}
	}
}

func TestRateHasAnExampleOfAtomics(t *testing.T) {
	invoke(t, "rate --help").want(0, "rxdping rate --op atomic")
}

func TestABitRateIsNotExceeded(t *testing.T) {
	t.Parallel()
	addr := serveLoopback(t)
	for _, how := range []string{"--op send", "--op read", "--dgram", "-R"} {
		// Each run has 50 operations of 4 ms each.
		o := invoke(t, "bw -b 2M -s 1000 -n 50000 --json", how, addr).want(0)
		s := o.summary("bytes")
		if s.number("seconds") < 0.2 {
			o.fail("it went faster than -b")
		}
		if reached := s.number("gbit_per_s") > 0.00195; reached && o.objects("stream")[0].number("to_s") > 0.9*s.number("seconds") && s["limited_by"] != "bitrate" {
			o.fail("want -b named as the limit")
		}
	}
}
