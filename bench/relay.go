package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
)

// A relay is a third process, which hosts the node of one end's address. It
// prints a line once it hosts. Then it twice reads a line and answers it: before
// the measured run and after. It exits when its input closes.

// startRelay returns once the relay hosts the node of the end that s describes.
func (h *harness) startRelay(g *group, s spec) *process {
	s.Profile = h.profilePath("relay")
	p := g.start(childCommand("relay", s), weftEnv(s.Job.Transport), h.allowed)
	p.readLine()
	return p
}

// markRun tells the relays that the measured run starts or has ended.
func markRun(relays []*process) {
	for _, p := range relays {
		p.writeLine("mark")
	}
	readLines(relays)
}

func runRelay(s spec) error {
	config, err := s.rdsConfig()
	if err != nil {
		return err
	}
	node, err := config.ListenNode(s.Hosts[0])
	if err != nil {
		return err
	}
	in := bufio.NewReader(os.Stdin)
	say := func(line string) error {
		fmt.Println(line)
		_, err := in.ReadSlice('\n')
		return err
	}
	if err := say("hosting"); err != nil {
		return err
	}
	if err := profiled(s.Profile, func() error { return say("measuring") }); err != nil {
		return err
	}
	fmt.Println("done")
	_, err = io.Copy(io.Discard, in)
	return errors.Join(err, node.Close())
}
