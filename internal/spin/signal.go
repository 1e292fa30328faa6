package spin

// Signal leaves a wake-up in c, which has room for one, unless one is already there.
func Signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
