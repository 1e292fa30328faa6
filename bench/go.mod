module github.com/weft-rdma/weft/bench

go 1.26.0

require (
	golang.org/x/sys v0.50.0
	google.golang.org/grpc v1.86.0
)

require (
	github.com/weft-rdma/weft v0.0.0
	golang.org/x/net v0.60.0 // indirect
	golang.org/x/text v0.42.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260921155816-b14227669459 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

replace github.com/weft-rdma/weft => ../
