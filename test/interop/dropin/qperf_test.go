//go:build interop

package dropin

import "testing"

func TestQperf(t *testing.T) {
	const port = 19765
	for _, c := range []struct {
		counter string // what the client does
		tests   []string
	}{
		{"sends", []string{"rc_bw", "rc_bi_bw", "rc_lat", "uc_bw", "uc_bi_bw", "uc_lat", "ud_bw", "ud_bi_bw", "ud_lat"}},
		{"reads", []string{"rc_rdma_read_bw", "rc_rdma_read_lat"}},
		{"writes", []string{
			"rc_rdma_write_bw", "rc_rdma_write_lat", "rc_rdma_write_poll_lat",
			"uc_rdma_write_bw", "uc_rdma_write_lat", "uc_rdma_write_poll_lat",
		}},
		{"atomics", []string{"rc_compare_swap_mr", "rc_fetch_add_mr", "ver_rc_compare_swap", "ver_rc_fetch_add"}},
	} {
		for _, test := range c.tests {
			t.Run(test, func(t *testing.T) {
				eachLayout(t, func(t *testing.T, server, client site) {
					p := server.serve(t, port, "qperf")
					r := client.run(t, "qperf", server.ip.String(), "--time", "1", test, "quit")
					r.printed(t, `(bw|latency|msg_rate) += +[0-9.]*[1-9]`)
					r.carried(t, traffic{c.counter: 10})
					p.waitAny(t).carried(t, traffic{"processes": 1})
				})
			})
		}
	}
}
