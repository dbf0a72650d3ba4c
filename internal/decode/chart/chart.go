// Package chart draws one direction of a flow as an SVG picture.
package chart

import (
	"bytes"
	"errors"
	"fmt"
	"image/color"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/decode/flow"
)

const width, height = 760, 600 // points

// The colours are of Okabe and Ito's palette, which colour-blind readers can tell apart.
var (
	blue      = color.RGBA{0, 114, 178, 255}
	green     = color.RGBA{0, 158, 115, 255}
	vermilion = color.RGBA{213, 94, 0, 255}
	paleBlue  = color.RGBA{204, 227, 240, 255}
	paleAmber = color.RGBA{252, 240, 210, 255}
	gridGrey  = color.Gray{228}
)

// Draw returns a picture of the direction that sent the most bytes among flows,
// which must have traces.
func Draw(flows []*flow.Report) ([]byte, error) {
	var c chart
	for _, r := range flows {
		for _, d := range r.Directions {
			if c.dir == nil || d.WireBytes > c.dir.WireBytes {
				c.flow, c.dir = r, d
			}
		}
	}
	if c.dir == nil {
		return nil, errors.New("there are no rxd packets to plot")
	}
	unit, name := unitFor(float64(c.flow.Duration), timeUnits...)
	c.unit = unit
	panels := []*plot.Plot{c.sequence(), c.roundTrips(), c.goodput()}
	panels[2].X.Label.Text = "time since the capture began (" + name + ")"
	canvas := vgsvg.New(width, height)
	c.arrange(draw.New(canvas), panels, []vg.Length{0.5, 0.23, 0.27})
	var svg bytes.Buffer
	_, err := canvas.WriteTo(&svg)
	// The library names only its own font, which a viewer may lack. Arial has the same widths.
	return bytes.ReplaceAll(svg.Bytes(), []byte("font-family:Liberation Sans"), []byte("font-family:Liberation Sans,Arial,sans-serif")), err
}

type chart struct {
	flow *flow.Report
	dir  *flow.Direction
	unit float64 // of the time axis, in nanoseconds
}

var timeUnits = []string{"µs", "ms", "s"}

// unitFor returns the unit that suits values up to most. The first name is that
// of 1000, and each further one is of 1000 times more.
func unitFor(most float64, names ...string) (unit float64, name string) {
	for unit = 1000; len(names) > 1 && most >= 2000*unit; unit *= 1000 {
		names = names[1:]
	}
	return unit, names[0]
}

func (c *chart) x(at time.Duration) float64 { return float64(at) / c.unit }

// panel returns an empty plot, with the stalls and silences shaded.
func (c *chart) panel(label string, named bool) *plot.Plot {
	p := plot.New()
	sans := func(size vg.Length) font.Font { return font.Font{Typeface: "Liberation", Variant: "Sans", Size: size} }
	p.Title.TextStyle.Font, p.Legend.TextStyle.Font = sans(12), sans(10)
	p.Title.Padding, p.Legend.Padding = 8, 3
	for _, axis := range []*plot.Axis{&p.X, &p.Y} {
		axis.Label.TextStyle.Font, axis.Tick.Label.Font = sans(10), sans(9)
		axis.Tick.Marker, axis.Padding = roundTicks{}, 0
	}
	p.Y.Label.Text, p.Y.Label.Padding = label, 6
	p.Legend.Top, p.Legend.Left, p.Legend.XOffs, p.Legend.YOffs = true, true, 8, -4
	for _, f := range c.flow.Findings {
		if at, d := time.Duration(f.At), time.Duration(f.For); d > 0 {
			b := band{from: c.x(at), to: c.x(at + d)}
			p.Add(b)
			if named {
				p.Legend.Add(strings.ReplaceAll(string(f.Kind), "_", " ")+", "+decode.Duration(d), b)
			}
		}
	}
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = gridGrey, gridGrey
	p.Add(grid)
	return p
}

// scatter adds a series to p, with its values divided by unit, and to the legend if it has a name.
func (c *chart) scatter(p *plot.Plot, name string, series flow.Series, unit float64, style draw.GlyphStyle) {
	s := &plotter.Scatter{GlyphStyle: style}
	for _, pt := range series.Points {
		s.XYs = append(s.XYs, plotter.XY{X: c.x(pt.At), Y: pt.Value / unit})
	}
	p.Add(s)
	if name != "" && len(s.XYs) > 0 {
		p.Legend.Add(name, s)
	}
}

func (c *chart) sequence() *plot.Plot {
	p, d := c.panel("packet number", true), c.dir
	p.Title.Text = fmt.Sprintf("%v to %v, %s wire: %s, %s", d.From, d.To, c.flow.Wire, decode.Count(d.Packets, "packet"), decode.Bytes(d.WireBytes))
	c.scatter(p, "sent", d.Trace.Sent, 1, draw.GlyphStyle{Color: blue, Radius: 1.5, Shape: draw.BoxGlyph{}})
	c.scatter(p, "acknowledged", d.Trace.Acked, 1, draw.GlyphStyle{Color: green, Radius: 0.9, Shape: draw.BoxGlyph{}})
	c.scatter(p, fmt.Sprintf("resent (%d)", d.Resends), d.Trace.Resent, 1, draw.GlyphStyle{Color: vermilion, Radius: 3.5, Shape: draw.CrossGlyph{}})
	return p
}

func (c *chart) roundTrips() *plot.Plot {
	unit, name := unitFor(float64(c.dir.MaxRTT), timeUnits...)
	p := c.panel("round trip ("+name+")", false)
	c.scatter(p, "", c.dir.Trace.RTT, unit, draw.GlyphStyle{Color: blue, Radius: 1.1, Shape: draw.BoxGlyph{}})
	p.Y.Min = 0
	return p
}

func (c *chart) goodput() *plot.Plot {
	bins := c.dir.Trace.Goodput
	peak := slices.Max(append(bins.Bytes, 0))
	rate := func(n uint64) float64 { return 8 * float64(n) / bins.Width.Seconds() }
	unit, name := unitFor(rate(peak), "kbit/s", "Mbit/s", "Gbit/s")
	p := c.panel("goodput ("+name+")", false)
	p.Y.Min = 0
	if peak == 0 {
		return p
	}
	xys := plotter.XYs{{X: c.x(bins.Start)}}
	for i, n := range bins.Bytes {
		xys = append(xys, plotter.XY{X: c.x(bins.Start) + float64(i)*c.x(bins.Width), Y: rate(n) / unit})
	}
	xys = append(xys, plotter.XY{X: xys[len(xys)-1].X + c.x(bins.Width)})
	p.Add(&plotter.Line{XYs: xys, StepStyle: plotter.PostStep, LineStyle: draw.LineStyle{Color: blue, Width: 1}, FillColor: paleBlue})
	return p
}

// arrange stacks the panels, each with its share of the height, on one time axis.
func (c *chart) arrange(page draw.Canvas, panels []*plot.Plot, shares []vg.Length) {
	page.SetColor(color.White)
	page.Fill(page.Path())
	page = draw.Crop(page, 10, -16, 8, -8)
	from, to := c.x(time.Duration(c.flow.Start)), c.x(time.Duration(c.flow.Start+c.flow.Duration))
	margin := max((to-from)/100, math.Abs(to)*1e-9, 1e-3)
	var rows [][]*plot.Plot
	for _, p := range panels {
		p.X.Min, p.X.Max = from-margin, to+margin
		if math.IsInf(p.Y.Max, 0) { // it is empty
			p.Y.Min, p.Y.Max = 0, 1
		}
		p.Y.Max += max((p.Y.Max-p.Y.Min)/20, math.Abs(p.Y.Max)*1e-9, 1e-3)
		rows = append(rows, []*plot.Plot{p})
	}
	top := page.Max.Y
	for i, row := range plot.Align(rows, draw.Tiles{Rows: len(rows), Cols: 1}, page) {
		row[0].Max.Y, row[0].Min.Y = top, top-shares[i]*page.Size().Y+6
		top = row[0].Min.Y - 6
		panels[i].Draw(row[0])
	}
}

// A band shades a span of time.
type band struct{ from, to float64 }

func (b band) Plot(c draw.Canvas, p *plot.Plot) {
	x, _ := p.Transforms(&c)
	c.Min.X, c.Max.X = max(x(b.from), c.Min.X), min(x(b.to), c.Max.X)
	b.Thumbnail(&c)
}

func (band) Thumbnail(c *draw.Canvas) {
	c.SetColor(paleAmber)
	c.Fill(c.Path())
}

// roundTicks marks an axis in steps of 1, 2 or 5 times a power of ten. The
// default often has only three labels, and gives large numbers exponents.
type roundTicks struct{}

func (roundTicks) Ticks(lo, hi float64) []plot.Tick {
	const most = 8
	step := math.Pow(10, math.Floor(math.Log10((hi-lo)/most)))
	for _, factor := range []float64{2, 2.5, 2} {
		if (hi-lo)/step > most {
			step *= factor
		}
	}
	decimals := max(0, -int(math.Floor(math.Log10(step)+1e-9)))
	var ticks []plot.Tick
	for i := range most + 1 {
		if v := (math.Ceil(lo/step) + float64(i)) * step; v <= hi {
			ticks = append(ticks, plot.Tick{Value: v, Label: strconv.FormatFloat(v, 'f', decimals, 64)})
		}
	}
	return ticks
}
