//go:build bench

package bench

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"fusenfs.io/csi/test/lab"
)

type cell struct{ link, client, workload string }

// results holds the values of all rounds.
type results map[cell][]float64

func (r results) add(c cell, value float64) { r[c] = append(r[c], value) }

func median(values []float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}

// figure gives three significant digits, or all of a larger whole number.
func figure(value float64) string {
	switch {
	case math.IsNaN(value):
		return ""
	case value >= 100:
		return fmt.Sprintf("%.0f", value)
	}
	return fmt.Sprintf("%.3g", value)
}

// speedRatio is above 1 where a is the faster.
func (r results) speedRatio(a, b cell, w workload) float64 {
	a.workload, b.workload = w.name, w.name
	if w.unit == seconds {
		a, b = b, a
	}
	return median(r[a]) / median(r[b])
}

// comparisons are the rows of the table of ratios.
var comparisons = [][2]cell{
	{{link: delayed, client: v41}, {link: delayed, client: wireLimit}},
	{{link: delayed, client: v3}, {link: delayed, client: wireLimit}},
	{{link: delayed, client: v41}, {link: loopback, client: fuseLimit}},
	{{link: delayed, client: v3}, {link: loopback, client: fuseLimit}},
	{{link: loopback, client: v3}, {link: loopback, client: otherName}},
	{{link: loopback, client: v41}, {link: loopback, client: otherName}},
	{{link: loopback, client: v41}, {link: loopback, client: native}},
	{{link: delayed, client: v41}, {link: delayed, client: native}},
	{{link: loopback, client: builtin}, {link: loopback, client: v41}},
	{{link: loopback, client: builtinTLS}, {link: loopback, client: builtin}},
}

// table collects Markdown rows, and leaves out those with no figure.
type table struct{ strings.Builder }

func (t *table) head(columns ...string) {
	fmt.Fprintf(t, "\n| %s |\n|%s\n", strings.Join(columns, " | "), strings.Repeat(" --- |", len(columns)))
}

func (t *table) row(name string, figures ...string) {
	if strings.Join(figures, "") != "" {
		fmt.Fprintf(t, "| %s | %s |\n", name, strings.Join(figures, " | "))
	}
}

func eachWorkload(text func(workload) string) (cells []string) {
	for _, w := range workloads() {
		cells = append(cells, text(w))
	}
	return cells
}

func (r results) tables() string {
	var clients []string
	for c := range r {
		clients = append(clients, c.client)
	}
	slices.Sort(clients)
	var out table
	for _, link := range []string{delayed, loopback} {
		out.head(append([]string{link}, eachWorkload(func(w workload) string { return w.name + ", " + w.unit })...)...)
		for _, client := range slices.Compact(slices.Clone(clients)) {
			out.row(client, eachWorkload(func(w workload) string { return figure(median(r[cell{link, client, w.name}])) })...)
		}
	}
	out.head(append([]string{"speed ratio"}, eachWorkload(func(w workload) string { return w.name })...)...)
	for _, pair := range comparisons {
		a, b := pair[0], pair[1]
		out.row(fmt.Sprintf("%s ÷ %s (%s)", a.client, b.client, a.link), eachWorkload(func(w workload) string {
			return figure(math.Round(100*r.speedRatio(a, b, w)) / 100)
		})...)
	}
	return out.String()
}

// chart draws each client's data rates at 2 ms as a share of the wire limit.
func (r results) chart() string {
	const left, unit, barHeight = 110, 380, 16
	bars := []struct{ client, colour string }{{v41, "#1f6feb"}, {v3, "#79b8ff"}, {otherName, "#9a9a9a"}}
	var body strings.Builder
	y := 44
	for _, w := range workloads() {
		if w.job == nil {
			continue
		}
		fmt.Fprintf(&body, `<text x="10" y="%d">%s</text>`+"\n", y+12, w.name)
		for _, bar := range bars {
			ratio := r.speedRatio(cell{link: delayed, client: bar.client}, cell{link: delayed, client: wireLimit}, w)
			if math.IsNaN(ratio) {
				continue
			}
			width := int(min(ratio, 1.3) * unit)
			fmt.Fprintf(&body, `<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/><text x="%d" y="%d">%.2f %s</text>`+"\n",
				left, y, width, barHeight-2, bar.colour, left+width+6, y+11, ratio, bar.client)
			y += barHeight
		}
		y += barHeight
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="740" height="%[1]d" font-family="sans-serif" font-size="12">
<rect width="740" height="%[1]d" fill="white"/>
<text x="10" y="22" font-size="14">Speed at 2 ms of round trip. The line is libnfs with no FUSE.</text>
<line x1="%[2]d" x2="%[2]d" y1="34" y2="%[1]d" stroke="#ccc"/>
%[3]s</svg>
`, y, left+unit, body.String())
}

// publish writes a result to dist/bench, and prints it if it is text.
func publish(t *testing.T, name, content string) {
	t.Helper()
	directory := filepath.Join(lab.Repository(t), "dist", "bench")
	lab.Check(t, os.MkdirAll(directory, 0o755))
	lab.Check(t, os.WriteFile(filepath.Join(directory, name), []byte(content), 0o644))
	if filepath.Ext(name) == ".md" {
		fmt.Println(content)
	}
}
