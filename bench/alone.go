package main

import (
	"context"
	"fmt"
	"path"
	"strconv"
)

// runAlone prints each run of one contender, for tuning.
func (h *harness) runAlone(ctx context.Context, name string, j job) error {
	cs, err := h.contenders(ctx, name)
	if err != nil {
		return err
	}
	if err := checkContender(name, j); err != nil {
		return err
	}
	j = h.complete(j)
	h.label = path.Join(string(j.Transport), string(j.Verbs.Op), string(j.Work), strconv.Itoa(j.Size))
	_, inGo := parties[name]
	for _, c := range cs {
		var figures []float64
		for range h.pairs {
			s, cores, err := h.runProbed(ctx, c, j)
			if err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
			figures = append(figures, s.figure)
			fmt.Printf("%s: %s, cores: %s", c.name, j.format(s.figure), cores)
			if inGo {
				fmt.Printf(", allocations per message: %s", digits(s.allocs))
			}
			fmt.Println()
		}
		fmt.Printf("%s: median %s\n", c.name, j.format(median(figures)))
	}
	return nil
}

func (h *harness) runProbed(ctx context.Context, c contender, j job) (s sample, cores string, err error) {
	before, err := h.distance(j.Layout)
	if err != nil {
		return s, "", err
	}
	if s, err = c.run(ctx, j); err != nil {
		return s, "", err
	}
	after, err := h.distance(j.Layout)
	if after != before {
		return s, fmt.Sprintf("%s then %s", before, after), err
	}
	return s, string(after), err
}
