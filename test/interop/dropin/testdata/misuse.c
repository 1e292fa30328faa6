/* misuse none|lkey|rkey|state|send-queue|cq
 * Makes one mistake, and exits with 0 if libibverbs reports it as an adapter would. */
#include <errno.h>
#include <string.h>

#include "fault_pair.h"

int main(int argc, char **argv)
{
	MUST(argc == 2);
	const char *mistake = argv[1];
	static struct end a, b;
	open_end(&a, IBV_QPT_RC, strcmp(mistake, "cq") ? 2 * DEPTH : 1);
	open_end(&b, IBV_QPT_RC, 2 * DEPTH);
	struct ibv_send_wr write = {.opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {(uintptr_t)b.messages, b.mr->rkey}};
	uint32_t lkey = a.mr->lkey;
	if (!strcmp(mistake, "state")) {
		MUST(post(&a, write, 0, lkey) == EINVAL);
		return 0;
	}
	connect_end(&a, &b);
	connect_end(&b, &a);

	if (!strcmp(mistake, "send-queue")) {
		for (int i = 0; i < DEPTH; i++)
			MUST(!post(&a, write, i, lkey));
		MUST(post(&a, write, DEPTH, lkey) == ENOMEM);
	} else if (!strcmp(mistake, "cq")) {
		for (int i = 0; i <= a.cq->cqe; i++)
			MUST(!post(&a, write, i, lkey));
		MUST(next_event(&a).event_type == IBV_EVENT_CQ_ERR);
		struct ibv_wc wc;
		while (ibv_poll_cq(a.cq, 1, &wc) > 0)
			continue;
		MUST(ibv_poll_cq(a.cq, 1, &wc) < 0);
	} else {
		/* What the mistake flushes must not be reported too. */
		enum ibv_wc_status first = IBV_WC_SUCCESS;
		if (!strcmp(mistake, "lkey"))
			lkey = ~lkey, first = IBV_WC_LOC_PROT_ERR;
		if (!strcmp(mistake, "rkey"))
			write.wr.rdma.rkey = ~write.wr.rdma.rkey, first = IBV_WC_REM_ACCESS_ERR;
		MUST(!post(&a, write, 0, lkey) && !post(&a, write, 1, lkey));
		MUST(next_completion(&a).status == first);
		MUST(next_completion(&a).status == (first == IBV_WC_SUCCESS ? first : IBV_WC_WR_FLUSH_ERR));
		if (first == IBV_WC_REM_ACCESS_ERR)
			MUST(next_event(&b).event_type == IBV_EVENT_QP_ACCESS_ERR);
	}
	return 0;
}
