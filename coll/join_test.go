package coll

import (
	"context"
	"encoding/json"
	"net"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/rxd"
)

func TestRanksStartInAnyOrder(t *testing.T) {
	for seed := range uint64(12) {
		w, mode := newWorld(t, seed, 5), rxdtest.Modes[seed%3]
		w.Faults = rough
		w.run(func(p *proc) {
			p.ICMP = seed%2 == 0
			p.cfg.Endpoint.Secret, p.cfg.Endpoint.TLS = mode.Secret, mode.TLS
			p.sleep(time.Duration(w.Rand.IntN(40)) * time.Second)
			g, err := p.join(background)
			must(t, err)
			defer g.Close()
			must(t, everyCall(background, g, 0, 1))
		})
	}
}

func TestCertificatesForAddresses(t *testing.T) {
	w, authority := newWorld(t, 1, 4), testca.New("job")
	for _, p := range w.procs {
		p.cfg.Endpoint.TLS = authority.Config(p.Addr().String())
	}
	w.runJob(func(_ *proc, g *Group) { must(t, everyCall(background, g, 0, 1)) })
}

func TestACertificateForAnotherAddressFailsTheJob(t *testing.T) {
	w, authority := newWorld(t, 1, 3), testca.New("job")
	w.run(func(p *proc) {
		p.cfg.Endpoint.TLS = authority.Config(w.procs[min(p.cfg.Rank, 1)].Addr().String())
		_, err := p.join(background)
		wantError(t, err, rxd.ErrUnreachable)
		if p.cfg.Rank != 2 {
			wantBlame(t, err, 2, nil, "certificate")
		}
	})
}

// The intruder comes while rank 2 is missing, or else once the job is running.
func TestIntrudersAreToldWhy(t *testing.T) {
	for text, c := range map[string]struct {
		change func(*Config)
		kind   error
	}{
		"it has size 4, and rank 0 has size 3": {func(c *Config) { c.Size = 4 }, ErrMismatch},
		"rank 1 is repeated":                   {func(*Config) {}, ErrMismatch},
		"another job":                          {func(c *Config) { c.Job = "other" }, ErrMismatch},
		"secret":                               {func(c *Config) { c.Endpoint.Secret = rxdtest.Pattern(2, rxd.SecretLen) }, rxd.ErrUnreachable},
	} {
		for _, after := range []time.Duration{time.Second, 3 * time.Second} {
			w := newWorld(t, 1, 3)
			intruder := w.add(1, 3)
			w.run(func(p *proc) {
				p.cfg.Endpoint.Secret = rxdtest.Pattern(1, rxd.SecretLen)
				if p == intruder {
					c.change(&p.cfg)
					p.sleep(after)
					_, err := p.join(p.within(time.Minute))
					wantError(t, err, c.kind, text)
					return
				}
				p.sleep(time.Duration(p.cfg.Rank/2) * 2 * time.Second)
				g, err := p.join(background)
				must(t, err)
				defer g.Close()
				p.sleep(5 * time.Second)
				must(t, everyCall(background, g, 0, 1))
			})
		}
	}
}

func TestTimeoutNamesTheMissing(t *testing.T) {
	for _, impatient := range []int{0, 3} {
		newWorld(t, 1, 8).run(func(p *proc) {
			limit := 2 * time.Second
			switch p.cfg.Rank {
			case 2, 5, 6, 7:
				return
			case impatient:
				limit = time.Second
			}
			_, err := p.join(p.within(limit))
			if p.cfg.Rank == impatient {
				wantError(t, err, context.DeadlineExceeded, "missing ranks: 2, 5-7")
			}
			wantError(t, err, nil, "missing ranks: ", "5-7")
		})
	}
	newWorld(t, 1, 2).run(func(p *proc) {
		if p.cfg.Rank == 1 {
			_, err := p.join(p.within(time.Minute))
			wantError(t, err, context.DeadlineExceeded, "rank 0 is missing")
		}
	})
}

func TestARankMayBeRestartedWhileOthersJoin(t *testing.T) {
	for _, killed := range []bool{false, true} {
		w := newWorld(t, 1, 3)
		early := w.add(1, 3)
		w.run(func(p *proc) {
			if p == early {
				if killed {
					w.After(time.Second/2, p.kill)
				}
				_, err := p.join(p.within(time.Second))
				wantError(t, err, nil)
				return
			}
			p.sleep(time.Duration(p.cfg.Rank) * 3 * time.Second)
			g, err := p.join(background)
			must(t, err)
			must(t, g.Close())
		})
	}
}

// Rank 1 dies a moment before rank 2 comes, so that rank 0 has not noticed.
func TestARankThatDiesJustBeforeTheLastComesLosesOnlyItsPlace(t *testing.T) {
	for _, replaced := range []bool{true, false} {
		for _, silent := range []bool{false, true} {
			w := newWorld(t, 1, 3)
			early := w.add(1, 3)
			early.ICMP = !silent
			w.After(time.Second-time.Millisecond, early.kill)
			w.run(func(p *proc) {
				if p == early {
					_, err := p.join(background)
					wantError(t, err, nil)
					return
				}
				p.sleep([]time.Duration{0, 15 * time.Second, time.Second}[p.cfg.Rank])
				if replaced {
					g, err := p.join(background)
					must(t, err)
					defer g.Close()
					must(t, everyCall(background, g, 0, 1))
				} else if p.cfg.Rank != 1 {
					_, err := p.join(p.within(5 * time.Second))
					wantError(t, err, nil, "missing ranks: 1")
				}
			})
		}
	}
}

func TestBadConfigs(t *testing.T) {
	const root = "127.0.0.1:7000"
	for text, cfg := range map[string]Config{
		"Size is 0":         {Root: root},
		"Size is 65537":     {Size: maxSize + 1, Root: root},
		"from 0 to 1":       {Rank: 2, Size: 2, Root: root},
		"a host and a port": {Size: 2, Root: "127.0.0.1"},
		"Root must":         {Size: 2, Root: "127.0.0.1:0"},
		"RxCQ":              {Size: 2, Root: root, Endpoint: rxd.Config{RxCQ: cq.New(0)}},
	} {
		_, err := Join(background, cfg)
		wantError(t, err, nil, text)
	}
}

func setEnv(t *testing.T, settings string) {
	for _, l := range launchers {
		for _, name := range append([]string{l.rank, l.size, l.localSize, l.hosts, "MASTER_ADDR", "MASTER_PORT"}, l.job...) {
			if name != "" {
				t.Setenv(name, "")
			}
		}
	}
	for setting := range strings.FieldsSeq(settings) {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
}

func TestFromEnv(t *testing.T) {
	const (
		torch = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500 TORCHELASTIC_RUN_ID=run "
		mpi   = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=77 "
		slurm = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=12 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=r[2,4]gpu[07-09,12],cpu1 "
	)
	for settings, want := range map[string]Config{
		torch:                                {Rank: 1, Size: 4, Root: "head:29500", Job: "run"},
		slurm + torch + "MASTER_ADDR=::1":    {Rank: 1, Size: 4, Root: "[::1]:29500", Job: "run"},
		slurm:                                {Rank: 5, Size: 8, Root: "r2gpu07:28090", Job: "12.0"},
		slurm + mpi + "MASTER_ADDR=head":     {Rank: 2, Size: 3, Root: "head:27572", Job: "77"},
		mpi + "OMPI_COMM_WORLD_LOCAL_SIZE=3": {Rank: 2, Size: 3, Root: "127.0.0.1:27572", Job: "77"},
	} {
		setEnv(t, settings)
		got, err := FromEnv()
		if err != nil || got.Rank != want.Rank || got.Size != want.Size || got.Root != want.Root || got.Job != want.Job {
			t.Errorf("%s: got rank %d of %d at %s in %q, %v", settings, got.Rank, got.Size, got.Root, got.Job, err)
		}
	}
	for settings, text := range map[string]string{
		"":                                   "no launcher",
		torch + "RANK=4":                     `RANK is "4", and must be a number from 0 to 3`,
		torch + "WORLD_SIZE=x":               `WORLD_SIZE is "x"`,
		torch + "MASTER_PORT=0":              "MASTER_PORT",
		mpi + "OMPI_COMM_WORLD_LOCAL_SIZE=2": "set MASTER_ADDR",
	} {
		setEnv(t, settings)
		_, err := FromEnv()
		wantError(t, err, nil, text)
	}
}

func FuzzFromEnv(f *testing.F) {
	f.Add("1", "4", "", "gpu[07-09,12],cpu1")
	f.Add("-1", "99999999999999999999", "80", "a[,b")
	f.Fuzz(func(t *testing.T, rank, size, port, hosts string) {
		if strings.ContainsRune(rank+size+port+hosts, 0) {
			return
		}
		setEnv(t, "")
		for name, value := range map[string]string{"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": size, "MASTER_PORT": port, "SLURM_STEP_NODELIST": hosts} {
			t.Setenv(name, value)
		}
		if cfg, err := FromEnv(); err == nil && (cfg.Rank < 0 || cfg.Rank >= cfg.Size || strings.Contains(cfg.Root, ",")) {
			t.Errorf("got rank %d of %d at %s", cfg.Rank, cfg.Size, cfg.Root)
		}
	})
}

func wantPrintable(t *testing.T, err error) {
	if err != nil && strings.ContainsFunc(err.Error(), unicode.IsControl) {
		t.Errorf("%q is not plain text", err)
	}
}

func FuzzRoster(f *testing.F) {
	f.Add(encode(roster{Token: "t", Addrs: []string{"", "10.0.0.2:1"}}))
	f.Add(encode(roster{Mismatch: "\x1b[2J"}))
	f.Add(encode(roster{Missing: "\n"}))
	f.Fuzz(func(t *testing.T, b []byte) {
		r, err := parseRoster(b, 2)
		wantPrintable(t, err)
		if err == nil && len(r.Addrs) != 2 {
			t.Errorf("took %d addresses", len(r.Addrs))
		}
	})
}

// FuzzMessages has rank 1 send any control, and any first message of a call or of Shrink.
func FuzzMessages(f *testing.F) {
	h := callOf[int32](allReduce, Sum, 0, 1).header()
	f.Add(encode(control{Hello: &hello{Rank: 1, Size: 2, Leaving: true}}), append(h[:], 1, 2, 3, 4))
	f.Add(encode(control{Hello: &hello{Rank: -1, Size: 2}}), h[:])
	f.Add(encode(control{Notice: &notice{JobRank: 1, Cause: gaveUp, Reason: "\x1b[2J"}}), []byte{})
	f.Add(encode(control{Notice: &notice{JobRank: 9, Cause: lost}}), []byte(strings.Repeat("\xff", 9000)))
	f.Add([]byte("{"), []byte{0})
	f.Fuzz(func(t *testing.T, untagged, tagged []byte) {
		newWorld(t, 1, 2).runJob(func(p *proc, g *Group) {
			if g.Rank() == 0 {
				wantPrintable(t, AllReduce(p.within(time.Second), g, Sum, []int32{1}))
				next, err := g.Shrink(p.within(time.Second))
				wantPrintable(t, err)
				if err == nil {
					must(t, next.Close())
				}
				return
			}
			p.sleep(time.Millisecond)
			if c := new(control); json.Unmarshal(untagged, c) == nil && c.Notice != nil {
				c.Notice.Group = g.id
				untagged = encode(c)
			}
			g.node.post(rxd.Op{Kind: rxd.OpSend, Peer: g.node.peers[0], Buf: untagged})
			g.node.post(g.op(rxd.OpSend, &g.members[0], uint64(g.members[0].sent), tagged, nil))
			g.sendSet(&g.members[0], tagged)
			p.sleep(3 * time.Second)
		})
	})
}

// freeRoot returns an address on loopback that nothing listens at.
func freeRoot(t testing.TB) string {
	c, err := net.ListenPacket("udp", "127.0.0.1:0")
	must(t, err)
	defer c.Close()
	return c.LocalAddr().String()
}
