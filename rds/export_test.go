package rds

import "github.com/weft-rdma/weft/internal/inspect"

// Describe returns what this process would tell rds-info.
func Describe() inspect.RDS {
	var p inspect.Process
	process.describe(&p)
	return p.RDS
}
