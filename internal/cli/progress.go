package cli

import (
	"io"
	"os"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"
)

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

// A progress reads a file, and may show on standard error how far it has come.
type progress struct {
	file    *os.File
	display *mpb.Progress // nil when nothing is shown
	bar     *mpb.Bar
}

func startProgress(file *os.File, shown bool) *progress {
	p := &progress{file: file}
	if !shown {
		return p
	}
	p.display = mpb.New(mpb.WithOutput(os.Stderr))
	speed := decor.AverageSpeed(decor.SizeB1024(0), "% .1f", decor.WCSyncSpace)
	// With a total of 0 the bar waits for finish, rather than completing when the last byte is read.
	if size := remainingSize(file); size > 0 {
		p.bar = p.display.AddBar(0,
			mpb.PrependDecorators(decor.CountersKibiByte("% .1f / % .1f")),
			mpb.AppendDecorators(decor.Percentage(), speed, decor.OnComplete(decor.AverageETA(decor.ET_STYLE_GO, decor.WCSyncSpace), "done")))
		p.bar.SetTotal(size, false)
	} else {
		p.bar = p.display.New(0, mpb.NopStyle(), mpb.PrependDecorators(decor.CurrentKibiByte("% .1f"), speed))
	}
	return p
}

// remainingSize returns 0 if it is unknown.
func remainingSize(file *os.File) int64 {
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return 0
	}
	offset, _ := file.Seek(0, io.SeekCurrent)
	return info.Size() - offset
}

func (p *progress) Read(b []byte) (int, error) {
	n, err := p.file.Read(b)
	if p.display != nil {
		p.bar.IncrBy(n)
	}
	return n, err
}

func (p *progress) finish(complete bool) {
	if p.display == nil {
		return
	}
	if complete {
		p.bar.SetTotal(-1, true)
	} else {
		p.bar.Abort(false)
	}
	p.display.Wait()
}
