package main

import (
	"cmp"
	"errors"
	"image/color"
	"io"
	"slices"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"
)

var (
	ourColor  = color.RGBA{R: 0x1f, G: 0x6f, B: 0xc5, A: 0xff}
	peerColor = color.RGBA{R: 0xa8, G: 0xad, B: 0xb3, A: 0xff}
)

// writeChart draws a panel of bars for each case that compares contenders.
func writeChart(w io.Writer, res *results) error {
	sans := font.Font{Typeface: "Liberation", Variant: "Sans"}
	plot.DefaultFont, plotter.DefaultFont = sans, sans

	var panels []*plot.Plot
	slots := 0
	for _, c := range res.Cases {
		slots = max(slots, len(c.Contenders))
	}
	for _, c := range res.Cases {
		bars := slices.DeleteFunc(slices.Clone(c.Contenders), func(r contenderResult) bool { return r.Median[r.Metric] <= 0 })
		if len(bars) > 1 {
			panels = append(panels, panel(c, bars, slots))
		}
	}
	if len(panels) == 0 {
		return errors.New("no case has two results to compare in a chart")
	}

	const pad = 14
	tiles := draw.Tiles{Cols: min(2, len(panels)), PadX: pad, PadY: pad, PadTop: pad, PadBottom: pad, PadLeft: pad, PadRight: pad}
	tiles.Rows = (len(panels) + tiles.Cols - 1) / tiles.Cols
	svg := vgsvg.New(vg.Length(tiles.Cols*360), vg.Length(tiles.Rows*(50+16*slots)+pad))
	canvas := draw.New(svg)
	canvas.SetColor(color.White)
	canvas.Fill(canvas.Path())
	for i, p := range panels {
		p.Draw(tiles.At(canvas, i%tiles.Cols, i/tiles.Cols))
	}
	_, err := svg.WriteTo(w)
	return err
}

// panel draws the best contender at the top, with room for slots bars.
func panel(c caseResult, bars []contenderResult, slots int) *plot.Plot {
	slices.SortStableFunc(bars, func(a, b contenderResult) int { return cmp.Compare(a.Median[a.Metric], b.Median[b.Metric]) })
	better := "shorter"
	if c.Metric == gbps || c.Metric == opsPerSecond {
		better = "longer"
		slices.Reverse(bars)
	}
	p := plot.New()
	p.Title.Text = c.Title + "\n" + labels[c.Metric] + "; " + better + " is better"
	p.Title.TextStyle.Font.Size, p.Title.Padding = 10, 4
	p.Y.Padding = 10

	names := make([]string, slots)
	var figures plotter.XYLabels
	for i, r := range bars {
		value, y := r.Median[r.Metric], slots-1-i
		bar := must(plotter.NewBarChart(plotter.Values{value}, 11))
		bar.Horizontal, bar.XMin, bar.LineStyle.Width, bar.Color = true, float64(y), 0, peerColor
		if r.Ours {
			bar.Color = ourColor
		}
		p.Add(bar)
		names[y] = r.Name
		text := number(value)
		if r.Metric != c.Metric {
			text += " " + labels[r.Metric]
		}
		figures.XYs, figures.Labels = append(figures.XYs, plotter.XY{X: value, Y: float64(y)}), append(figures.Labels, text)
	}
	text := must(plotter.NewLabels(figures))
	text.Offset = vg.Point{X: 4, Y: -3}
	p.Add(text)
	p.NominalY(names...)
	p.HideX()
	p.X.Max *= 1.35
	p.Y.Min, p.Y.Max = 0, float64(slots-1)
	return p
}
