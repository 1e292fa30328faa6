package spin

// Relax is the processor's pause between two polls of one cache line.
func Relax()
