//go:build !race

package rds

func raceRelease() {}
func raceAcquire() {}
