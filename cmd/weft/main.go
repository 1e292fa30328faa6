// Weft moves data over RDS and measures it. Run "weft help" for its tools.
package main

import (
	"os"

	"github.com/weft-rdma/weft/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args)) }
