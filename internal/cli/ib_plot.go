package cli

import (
	"fmt"
	"image/color"
	"math"
	"os"
	"strconv"

	"github.com/docker/go-units"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"
)

const (
	plotWidth   = 22 * vg.Centimeter
	panelHeight = 9 * vg.Centimeter
)

// These colours stay apart for readers who are colour-blind.
var curveColours = []color.Color{color.RGBA{0, 114, 178, 255}, color.RGBA{230, 159, 0, 255}, color.RGBA{0, 158, 115, 255}}

// A panel is one chart of figures against the size of a message.
type panel struct {
	label       string
	logarithmic bool
	curves      []curve
}

type curve struct {
	name  string
	value func(perftestRow) float64
}

func panelsFor(latency bool, unit bandwidthUnit) []panel {
	if latency {
		return []panel{{"Latency [µs]", true, []curve{
			{"median", func(r perftestRow) float64 { return r.Latency.P50 }},
			{"99th percentile", func(r perftestRow) float64 { return r.Latency.P99 }},
			{"minimum", func(r perftestRow) float64 { return r.Latency.Min }},
		}}}
	}
	return []panel{
		{"Bandwidth [" + unit.name + "]", false, []curve{{"", func(r perftestRow) float64 { return r.Bandwidth / unit.bytes }}}},
		{"Message rate [Mpps]", false, []curve{{"", func(r perftestRow) float64 { return r.Rate / 1e6 }}}},
	}
}

// savePlot draws the results of a run, of which there is at least one, as an SVG file.
func savePlot(path string, report *perftestReport, unit bandwidthUnit) error {
	var column [][]*plot.Plot
	for _, panel := range panelsFor(report.Options.Latency, unit) {
		chart, err := panel.chart(report.Results)
		if err != nil {
			return fmt.Errorf("--plot: %w", err)
		}
		column = append(column, []*plot.Plot{chart})
	}
	title := &column[0][0].Title
	title.Text = fmt.Sprintf("%s: %s on %s", perftestTitle(&report.Options), report.Options.Connection, report.Device)
	if link := report.Results[0].Link; link != "" {
		title.Text += " (" + link + ")"
	}
	title.Padding = 2 * vg.Millimeter
	column[len(column)-1][0].X.Label.Text = "Message size [bytes]"

	const margin = 4 * vg.Millimeter
	svg := vgsvg.New(plotWidth, panelHeight*vg.Length(len(column))+4*margin)
	page := draw.New(svg)
	page.SetColor(color.White)
	page.Fill(page.Path())
	tiles := draw.Tiles{Rows: len(column), Cols: 1, PadTop: margin, PadBottom: margin, PadLeft: margin, PadRight: margin, PadY: margin}
	for i, canvases := range plot.Align(column, tiles, page) {
		column[i][0].Draw(canvases[0])
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := svg.WriteTo(file); err != nil {
		return err
	}
	return file.Close()
}

func (p panel) chart(rows []perftestRow) (*plot.Plot, error) {
	const shortest = 0.001 // a logarithmic axis has no 0
	chart, grid := plot.New(), plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{Y: 225}, color.Gray{Y: 225}
	chart.Add(grid)
	for i, c := range p.curves {
		points := make(plotter.XYs, len(rows))
		for j, row := range rows {
			if points[j] = (plotter.XY{X: float64(row.Size), Y: c.value(row)}); p.logarithmic {
				points[j].Y = max(points[j].Y, shortest)
			}
		}
		line, dots, err := plotter.NewLinePoints(points)
		if err != nil {
			return nil, err
		}
		line.Color, line.Width = curveColours[i], vg.Points(1.5)
		dots.Color, dots.Shape = curveColours[i], draw.CircleGlyph{}
		if chart.Add(line, dots); c.name != "" {
			chart.Legend.Add(c.name, line, dots)
		}
	}
	chart.Legend.Top, chart.Legend.Left, chart.Legend.XOffs = true, true, 3*vg.Millimeter
	chart.Legend.YOffs, chart.Legend.Padding = -9*vg.Millimeter, vg.Millimeter
	chart.X.Scale, chart.X.Tick.Marker = plot.LogScale{}, sizeTicks(rows)
	chart.X.Min, chart.X.Max = chart.X.Min/math.Sqrt2, chart.X.Max*math.Sqrt2
	chart.Y.Label.Text = p.label
	if p.logarithmic {
		chart.Y.Scale, chart.Y.Tick.Marker = plot.LogScale{}, plot.TickerFunc(decadeTicks)
		chart.Y.Min, chart.Y.Max = chart.Y.Min/2, max(2*chart.Y.Max, 10*chart.Y.Min) // at least one decade has a label
	} else {
		chart.Y.Min, chart.Y.Max = 0, 1.05*chart.Y.Max
	}
	chart.Y.Tick.Marker = spaced(chart.Y.Tick.Marker)
	return chart, nil
}

func sizeTicks(rows []perftestRow) (ticks plot.ConstantTicks) {
	const roomForLabels = 12
	for i, row := range rows {
		tick := plot.Tick{Value: float64(row.Size)}
		if len(rows) <= roomForLabels || i%2 == 1 {
			tick.Label = units.CustomSize("%.4g%s", tick.Value, 1024, []string{"", "K", "M", "G"})
		}
		ticks = append(ticks, tick)
	}
	return ticks
}

// spaced leaves room after each label, for a viewer that lacks the font and takes a wider one.
func spaced(ticker plot.Ticker) plot.TickerFunc {
	return func(low, high float64) []plot.Tick {
		ticks := ticker.Ticks(low, high)
		for i := range ticks {
			if !ticks[i].IsMinor() {
				ticks[i].Label += "\u00a0\u00a0\u00a0"
			}
		}
		return ticks
	}
}

// decadeTicks writes 1000 where plot.LogTicks has 1e+03.
func decadeTicks(low, high float64) []plot.Tick {
	ticks := plot.LogTicks{}.Ticks(low, high)
	for i, tick := range ticks {
		if !tick.IsMinor() {
			ticks[i].Label = strconv.FormatFloat(tick.Value, 'f', -1, 32)
		}
	}
	return ticks
}
