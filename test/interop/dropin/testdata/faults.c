/* faults rc|uc|ud SENDS ARRIVALS EVENTS
 * Sends numbered messages one by one, waits for so many arrivals and events, and prints what it saw. */
#include <string.h>

#include "fault_pair.h"

static const char *const statuses[IBV_WC_GENERAL_ERR + 1] = {
	[IBV_WC_SUCCESS] = "ok", [IBV_WC_WR_FLUSH_ERR] = "FLUSH",
	[IBV_WC_RETRY_EXC_ERR] = "RETRY_EXC", [IBV_WC_RNR_RETRY_EXC_ERR] = "RNR_RETRY_EXC",
};

static void print_event(struct end *e)
{
	struct ibv_async_event event = next_event(e);
	if (event.event_type == IBV_EVENT_QP_FATAL && event.element.qp == e->qp)
		printf(" QP_FATAL");
	else if (event.event_type == IBV_EVENT_PORT_ERR || event.event_type == IBV_EVENT_PORT_ACTIVE)
		printf(" %s(%d)", event.event_type == IBV_EVENT_PORT_ERR ? "PORT_ERR" : "PORT_ACTIVE", event.element.port_num);
	else
		printf(" %s", ibv_event_type_str(event.event_type));
}

int main(int argc, char **argv)
{
	MUST(argc == 5);
	enum ibv_qp_type type = !strcmp(argv[1], "rc") ? IBV_QPT_RC : !strcmp(argv[1], "uc") ? IBV_QPT_UC : IBV_QPT_UD;
	static struct end a, b;
	open_end(&a, type, 2 * DEPTH);
	open_end(&b, type, 2 * DEPTH);
	post_receives(&b);
	connect_end(&a, &b);
	connect_end(&b, &a);
	struct ibv_send_wr wr = {.opcode = IBV_WR_SEND, .wr.ud = {.remote_qpn = b.qp->qp_num, .remote_qkey = QKEY}};
	MUST(wr.wr.ud.ah = ibv_create_ah(a.pd, &b.address));

	long start = milliseconds();
	printf("sent:");
	for (int i = 0; i < atoi(argv[2]); i++) {
		MUST(!post(&a, wr, i, a.mr->lkey));
		enum ibv_wc_status status = next_completion(&a).status;
		printf(" %s", statuses[status] ? statuses[status] : ibv_wc_status_str(status));
	}
	long took = milliseconds() - start;

	printf("; received:");
	for (int i = 0; i < atoi(argv[3]); i++) {
		struct ibv_wc wc = next_completion(&b);
		MUST(wc.status == IBV_WC_SUCCESS);
		printf(" %d", (int)b.messages[wc.wr_id].number);
	}
	printf("; events:");
	for (int i = 0; i < atoi(argv[4]); i++)
		print_event(&a);
	struct ibv_port_attr port;
	MUST(!ibv_query_port(b.context, 1, &port));
	printf("; port: %s\n%ld ms\n", port.state == IBV_PORT_ACTIVE ? "ACTIVE" : port.state == IBV_PORT_DOWN ? "DOWN" : "?", took);
	return 0;
}
