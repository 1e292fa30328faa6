// The corners of librdmacm that stock programs do not reach. The argument names a case.
// Both ends of each connection are in this process, on the loopback address.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <rdma/rsocket.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define WANT(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) WANT((call) == 0)
#define FAILS(call, error) (errno = 0, WANT((call) == -1 && errno == (error)))
#define NEXT(channel, kind) next(__LINE__, channel, RDMA_CM_EVENT_##kind)
#define SKIP(channel, kind) OK(rdma_ack_cm_event(NEXT(channel, kind)))

static void fail(int line, const char *what)
{
	fprintf(stderr, "line %d: not %s (errno: %m)\n", line, what);
	exit(1);
}

static struct rdma_event_channel *client_events, *server_events;

static struct rdma_cm_event *next(int line, struct rdma_event_channel *channel, enum rdma_cm_event_type kind)
{
	for (struct rdma_cm_event *event;; rdma_ack_cm_event(event)) {
		OK(rdma_get_cm_event(channel, &event));
		if (event->event == kind)
			return event;
		if (event->event != RDMA_CM_EVENT_TIMEWAIT_EXIT) {
			fprintf(stderr, "got %s with status %d\n", rdma_event_str(event->event), event->status);
			fail(line, rdma_event_str(kind));
		}
	}
}

static bool readable(struct rdma_event_channel *channel, int milliseconds)
{
	return rpoll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, milliseconds) == 1;
}

// The result lasts for the next call too.
static struct sockaddr *address(const char *ip, __be16 port)
{
	static struct sockaddr_in6 slots[2];
	static int turn;
	struct sockaddr_in6 *six = &slots[turn ^= 1];
	*six = (struct sockaddr_in6){.sin6_family = strchr(ip, ':') ? AF_INET6 : AF_INET, .sin6_port = port};
	void *raw = six->sin6_family == AF_INET6 ? (void *)&six->sin6_addr : (void *)&((struct sockaddr_in *)six)->sin_addr;
	WANT(inet_pton(six->sin6_family, ip, raw) == 1);
	return (struct sockaddr *)six;
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(channel, &id, (void *)7, space));
	return id;
}

static struct rdma_cm_id *listening(const char *ip, enum rdma_port_space space)
{
	struct rdma_cm_id *id = new_id(server_events, space);
	OK(rdma_bind_addr(id, address(ip, 0)));
	OK(rdma_listen(id, 1));
	return id;
}

static struct rdma_cm_id *resolved(const char *ip, __be16 port, enum rdma_port_space space)
{
	struct rdma_cm_id *id = new_id(client_events, space);
	OK(rdma_resolve_addr(id, NULL, address(ip, port), 1000));
	SKIP(client_events, ADDR_RESOLVED);
	OK(rdma_resolve_route(id, 1000));
	SKIP(client_events, ROUTE_RESOLVED);
	return id;
}

static const struct ibv_qp_cap small = {4, 4, 1, 1, 16};

static struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
	OK(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = id->qp_type, .cap = small, .sq_sig_all = 1}));
	return id;
}

static struct rdma_cm_id *dial(struct rdma_cm_id *listener, struct rdma_conn_param *param)
{
	struct rdma_cm_id *id = with_qp(resolved("127.0.0.1", rdma_get_src_port(listener), listener->ps));
	OK(rdma_connect(id, param));
	return id;
}

static struct rdma_cm_id *request(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *event = NEXT(channel, CONNECT_REQUEST);
	struct rdma_cm_id *id = event->id;
	OK(rdma_ack_cm_event(event));
	return id;
}

static struct rdma_cm_id *accepted(struct rdma_conn_param *param)
{
	struct rdma_cm_id *id = with_qp(request(server_events));
	OK(rdma_accept(id, param));
	SKIP(server_events, ESTABLISHED);
	SKIP(client_events, ESTABLISHED);
	return id;
}

static char inbox[64];

static void receive(struct rdma_cm_id *id)
{
	memset(inbox, 0, sizeof inbox);
	OK(rdma_post_recv(id, NULL, inbox, sizeof inbox, rdma_reg_msgs(id, inbox, sizeof inbox)));
}

static void say(struct ibv_qp *qp)
{
	struct ibv_sge text = {(uintptr_t) "hello", 6, 0};
	struct ibv_send_wr *bad, wr = {.sg_list = &text, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED};
	OK(ibv_post_send(qp, &wr, &bad));
}

static enum ibv_wc_status status(int (*get)(struct rdma_cm_id *, struct ibv_wc *), struct rdma_cm_id *id)
{
	struct ibv_wc wc;
	WANT(get(id, &wc) == 1);
	return wc.status;
}

static void heard(struct rdma_cm_id *id)
{
	WANT(status(rdma_get_recv_comp, id) == IBV_WC_SUCCESS && !strcmp(inbox, "hello"));
}

static struct ibv_qp_attr query(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
	return attr;
}

static void rejected(struct rdma_event_channel *channel, int reason, const char *text)
{
	struct rdma_cm_event *event = NEXT(channel, REJECTED);
	WANT(event->status == reason && event->param.conn.private_data_len == strlen(text));
	WANT(!strcmp(event->param.conn.private_data, text));
	OK(rdma_ack_cm_event(event));
}

static void ignore(int signal)
{
	(void)signal;
}

static void channels(void)
{
	struct rdma_cm_event *event;
	OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
	OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL));
	FAILS(rdma_get_cm_event(client_events, &event), EINTR);
	OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));

	OK(fcntl(client_events->fd, F_SETFL, O_NONBLOCK));
	FAILS(rdma_get_cm_event(client_events, &event), EAGAIN);
	struct rdma_cm_id *id = new_id(client_events, RDMA_PS_TCP);
	OK(rdma_resolve_addr(id, NULL, address("127.0.0.1", htons(1)), 1000));
	WANT(readable(client_events, 0));
	fd_set set;
	FD_ZERO(&set);
	FD_SET(client_events->fd, &set);
	FD_SET(server_events->fd, &set);
	WANT(rselect(FD_SETSIZE, &set, NULL, NULL, &(struct timeval){0}) == 1 && FD_ISSET(client_events->fd, &set));
	OK(rdma_migrate_id(id, server_events));
	WANT(!readable(client_events, 0) && id->channel == server_events);
	SKIP(server_events, ADDR_RESOLVED);

	OK(rdma_migrate_id(id, NULL));
	OK(rdma_resolve_route(id, 1000));
	WANT(id->event->event == RDMA_CM_EVENT_ROUTE_RESOLVED);
	FAILS(rdma_connect(with_qp(id), NULL), ECONNREFUSED);
	rdma_destroy_ep(id);
	WANT(!strcmp(rdma_event_str(RDMA_CM_EVENT_REJECTED), "RDMA_CM_EVENT_REJECTED") && !strcmp(rdma_event_str(99), "UNKNOWN EVENT"));
}

static void addresses(void)
{
	int count, on = 1;
	struct ibv_context **devices = rdma_get_devices(&count);
	WANT(count == 1 && !devices[1]);
	struct rdma_cm_id *both = listening("::", RDMA_PS_TCP), *id = new_id(server_events, RDMA_PS_TCP);
	__be16 port = rdma_get_src_port(both);
	WANT(port && !both->verbs);
	FAILS(rdma_bind_addr(id, address("127.0.0.1", port)), EADDRINUSE);
	FAILS(rdma_bind_addr(id, address("192.0.2.99", 0)), EADDRNOTAVAIL);
	OK(rdma_bind_addr(id, address("::1", 0)));
	WANT(id->verbs == devices[0] && id->port_num == 1 && id->pd);

	for (const char *ips[] = {"127.0.0.1", "::1", NULL}, **ip = ips; *ip; ip++) {
		struct rdma_cm_id *client = with_qp(resolved(*ip, port, RDMA_PS_TCP));
		union ibv_gid gid;
		OK(ibv_query_gid(client->verbs, 1, 0, &gid));
		WANT(client->route.num_paths == 1 && !memcmp(&gid, &client->route.addr.addr.ibaddr.sgid, sizeof gid));
		OK(rdma_connect(client, NULL));
		struct rdma_cm_id *server = accepted(NULL);
		WANT(server->verbs == devices[0] && server->context == (void *)7 && rdma_get_src_port(client));
		WANT(!memcmp(rdma_get_peer_addr(server), rdma_get_local_addr(client), sizeof(struct sockaddr_in6)));
		WANT(!memcmp(rdma_get_local_addr(server), address(*ip, port), sizeof(struct sockaddr_in6)));
	}
	rdma_free_devices(devices);

	OK(rdma_destroy_id(both));
	struct rdma_cm_id *six = new_id(server_events, RDMA_PS_TCP), *four = new_id(server_events, RDMA_PS_TCP);
	OK(rdma_set_option(six, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &on, sizeof on));
	OK(rdma_bind_addr(six, address("::", port)));
	OK(rdma_bind_addr(four, address("0.0.0.0", port)));

	__be16 shared = 0;
	for (int i = 0; i < 2; i++) {
		id = new_id(server_events, RDMA_PS_TCP);
		OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on, sizeof on));
		OK(rdma_bind_addr(id, address("127.0.0.1", shared)));
		shared = rdma_get_src_port(id);
	}
	OK(rdma_listen(id, 0));

	OK(rdma_resolve_addr(new_id(client_events, RDMA_PS_TCP), NULL, address("192.0.2.99", port), 1000)); // there is no route
	WANT(NEXT(client_events, ADDR_ERROR)->status == -ENETUNREACH);

	struct rdma_addrinfo *info;
	OK(rdma_getaddrinfo("::1", "7471", &(struct rdma_addrinfo){.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_UDP}, &info));
	WANT(info->ai_qp_type == IBV_QPT_UD && !info->ai_dst_addr && !memcmp(info->ai_src_addr, address("::1", htons(7471)), info->ai_src_len));
	rdma_freeaddrinfo(info);
	WANT(rdma_getaddrinfo("a name", NULL, &(struct rdma_addrinfo){.ai_flags = RAI_NUMERICHOST}, &info) == EAI_NONAME);
}

static void early_request(void)
{
	struct rdma_cm_id *listener = new_id(server_events, RDMA_PS_TCP);
	OK(rdma_bind_addr(listener, address("127.0.0.1", 0)));
	dial(listener, NULL);
	WANT(!readable(client_events, 100) && !readable(server_events, 0));
	OK(rdma_listen(listener, 0));
	accepted(NULL);
}

static void rejects(void)
{
	struct rdma_cm_id *listener = listening("127.0.0.1", RDMA_PS_TCP), *client = dial(listener, NULL);
	receive(client);
	OK(rdma_reject(request(server_events), "busy", 4));
	rejected(client_events, 28, "busy");
	WANT(status(rdma_get_recv_comp, client) == IBV_WC_WR_FLUSH_ERR);

	dial(listener, NULL);
	OK(rdma_destroy_id(request(server_events)));
	rejected(client_events, 28, "");

	client = dial(listener, NULL);
	struct rdma_cm_id *server = with_qp(request(server_events));
	rdma_destroy_ep(client);
	OK(rdma_accept(server, NULL));
	rejected(server_events, 28, "");

	__be16 port = rdma_get_src_port(listener);
	dial(listener, NULL);
	WANT(readable(server_events, -1));
	OK(rdma_destroy_id(listener));
	rejected(client_events, 28, "");
	WANT(!readable(server_events, 0));

	OK(rdma_connect(with_qp(resolved("127.0.0.1", port, RDMA_PS_TCP)), NULL));
	rejected(client_events, 8, "");
}

static void terms(void)
{
	uint8_t timeout = 21;
	struct rdma_cm_id *client = dial(listening("127.0.0.1", RDMA_PS_TCP), &(struct rdma_conn_param){
		.private_data = "ask", .private_data_len = 3, .responder_resources = 5, .initiator_depth = 3, .rnr_retry_count = 6});
	struct rdma_cm_event *event = NEXT(server_events, CONNECT_REQUEST);
	struct rdma_conn_param *got = &event->param.conn;
	WANT(got->private_data_len == 3 && !strcmp(got->private_data, "ask") && got->responder_resources == 3 && got->initiator_depth == 5);

	struct rdma_cm_id *server = with_qp(event->id);
	OK(rdma_set_option(server, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	receive(client);
	OK(rdma_accept(server, &(struct rdma_conn_param){.private_data = "yes", .private_data_len = 3, .responder_resources = 2, .initiator_depth = 9}));
	say(server->qp); // before it is established
	got = &NEXT(client_events, ESTABLISHED)->param.conn;
	WANT(!strcmp(got->private_data, "yes") && got->qp_num == server->qp->qp_num && client->qp->state == IBV_QPS_RTS);
	SKIP(server_events, ESTABLISHED);
	heard(client);
	FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);

	struct ibv_qp_attr c = query(client->qp), s = query(server->qp);
	WANT(c.max_rd_atomic == 2 && c.max_dest_rd_atomic == 5 && c.rnr_retry == 0);
	WANT(s.max_rd_atomic == 5 && s.max_dest_rd_atomic == 2 && s.rnr_retry == 6 && s.timeout == 21);
	say(client->qp);
	WANT(status(rdma_get_send_comp, client) == IBV_WC_RNR_RETRY_EXC_ERR);
	SKIP(client_events, DISCONNECTED);
	SKIP(server_events, DISCONNECTED);
}

static void disconnects(void)
{
	struct rdma_cm_id *listener = listening("127.0.0.1", RDMA_PS_TCP);
	for (int order = 0; order < 4; order++) {
		struct rdma_cm_id *ends[2];
		ends[0] = dial(listener, NULL);
		ends[1] = accepted(NULL);
		struct rdma_cm_id *first = ends[order % 2], *second = ends[!(order % 2)];
		receive(second);
		OK(rdma_disconnect(first));
		if (order >= 2)
			OK(rdma_disconnect(second));
		SKIP(second->channel, DISCONNECTED);
		SKIP(first->channel, DISCONNECTED);
		WANT(status(rdma_get_recv_comp, second) == IBV_WC_WR_FLUSH_ERR);
		OK(rdma_disconnect(second));
		OK(rdma_disconnect(first));
		if (order == 3) { // and no second DISCONNECTED before it
			SKIP(client_events, TIMEWAIT_EXIT);
			SKIP(server_events, TIMEWAIT_EXIT);
		}
		rdma_destroy_ep(first);
		rdma_destroy_ep(second);
	}
	struct rdma_cm_id *client = dial(listener, NULL);
	rdma_destroy_ep(accepted(NULL));
	SKIP(client->channel, DISCONNECTED);
}

static void bring_up(struct rdma_cm_id *id, struct ibv_qp *qp)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = {.qp_state = state};
		int mask;
		OK(rdma_init_qp_attr(id, &attr, &mask));
		OK(ibv_modify_qp(qp, &attr, mask));
	}
}

// The client's queue pair is its own, and of another context. The server's is not.
static void own_qp(void)
{
	struct rdma_cm_id *client = resolved("127.0.0.1", rdma_get_src_port(listening("127.0.0.1", RDMA_PS_TCP)), RDMA_PS_TCP);
	struct ibv_context *context = ibv_open_device(client->verbs->device);
	struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, NULL, 0);
	struct ibv_qp *qp = ibv_create_qp(ibv_alloc_pd(context), &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = small});
	OK(rdma_connect(client, &(struct rdma_conn_param){.qp_num = qp->qp_num, .retry_count = 7}));
	struct rdma_cm_id *server = with_qp(request(server_events));
	receive(server);
	OK(rdma_accept(server, NULL));
	SKIP(client_events, CONNECT_RESPONSE);
	WANT(!readable(server_events, 50));
	bring_up(client, qp);
	OK(rdma_establish(client));
	say(qp);
	SKIP(server_events, ESTABLISHED);
	heard(server);
	WANT(query(qp).dest_qp_num == server->qp->qp_num && !readable(client_events, 0));
}

static void no_qp(void)
{
	struct rdma_cm_id *client = resolved("127.0.0.1", rdma_get_src_port(listening("127.0.0.1", RDMA_PS_TCP)), RDMA_PS_TCP);
	struct rdma_conn_param param = {.qp_num = 1234};
	OK(rdma_connect(client, &param));
	struct rdma_cm_id *server = request(server_events);
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR};
	struct ibv_port_attr port;
	OK(rdma_init_qp_attr(server, &attr, &(int){0}));
	OK(ibv_query_port(server->verbs, 1, &port));
	WANT(attr.ah_attr.dlid == port.lid && attr.path_mtu == port.active_mtu);
	OK(rdma_accept(server, &param));
	SKIP(client_events, CONNECT_RESPONSE);
	OK(rdma_establish(client));
	SKIP(server_events, ESTABLISHED);
	OK(rdma_disconnect(server));
	SKIP(server_events, DISCONNECTED);
	SKIP(client_events, DISCONNECTED);
}

// The client leaves as soon as it has confirmed, in each of three ways.
static void brief_visits(void)
{
	enum { DISCONNECT, DESTROY, EXIT, WAYS };
	__be16 port = rdma_get_src_port(listening("127.0.0.1", RDMA_PS_TCP));
	for (int way = 0; way < WAYS; way++) {
		pid_t child = fork();
		if (!child) {
			client_events = rdma_create_event_channel();
			struct rdma_cm_id *client = resolved("127.0.0.1", port, RDMA_PS_TCP);
			struct ibv_cq *cq = ibv_create_cq(client->verbs, 8, NULL, NULL, 0);
			struct ibv_qp *qp = ibv_create_qp(client->pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = small});
			OK(rdma_connect(client, &(struct rdma_conn_param){.qp_num = qp->qp_num}));
			SKIP(client_events, CONNECT_RESPONSE);
			bring_up(client, qp);
			OK(rdma_establish(client));
			if (way != EXIT)
				OK((way == DISCONNECT ? rdma_disconnect(client) : rdma_destroy_id(client)) || ibv_destroy_qp(qp));
			_exit(0);
		}
		struct rdma_cm_id *server = with_qp(request(server_events));
		OK(rdma_accept(server, NULL));
		SKIP(server_events, ESTABLISHED);
		SKIP(server_events, DISCONNECTED);
		int result;
		WANT(wait(&result) == child && result == 0);
		rdma_destroy_ep(server);
	}
}

static void shared_queue(void)
{
	struct rdma_cm_id *client = dial(listening("127.0.0.1", RDMA_PS_TCP), NULL), *server = request(server_events);
	OK(rdma_create_srq(server, NULL, &(struct ibv_srq_init_attr){.attr = {.max_wr = 4, .max_sge = 1}}));
	OK(rdma_create_qp_ex(server, &(struct ibv_qp_init_attr_ex){.qp_type = IBV_QPT_RC, .cap = small}));
	WANT(server->qp->srq == server->srq);
	receive(server);
	OK(rdma_accept(server, NULL));
	SKIP(client_events, ESTABLISHED);
	say(client->qp);
	heard(server);
	rdma_destroy_ep(server);
}

static void datagrams(void)
{
	struct rdma_cm_id *listener = listening("127.0.0.1", RDMA_PS_UDP), *client = dial(listener, NULL);
	OK(rdma_reject(request(server_events), "no", 2));
	struct rdma_cm_event *event = NEXT(client_events, UNREACHABLE);
	WANT(event->status == 2 && !strcmp(event->param.ud.private_data, "no"));

	dial(listener, NULL);
	struct rdma_cm_id *server = request(server_events);
	OK(rdma_accept(server, &(struct rdma_conn_param){.qp_num = 1234, .private_data = "here", .private_data_len = 4}));
	OK(rdma_destroy_id(server));
	struct rdma_ud_param *found = &NEXT(client_events, ESTABLISHED)->param.ud;
	WANT(found->qp_num == 1234 && found->qkey == RDMA_UDP_QKEY && !strcmp(found->private_data, "here"));

	OK(rdma_join_multicast(client, address("239.1.2.3", 0), NULL));
	OK(rdma_leave_multicast(client, address("239.1.2.3", 0)));
	WANT(!readable(client_events, 0));
	FAILS(rdma_leave_multicast(client, address("239.1.2.3", 0)), EADDRNOTAVAIL);
	OK(rdma_join_multicast(client, address("239.1.2.3", 0), (void *)9));
	found = &NEXT(client_events, MULTICAST_JOIN)->param.ud;
	WANT(found->private_data == (void *)9 && found->qp_num == 0xFFFFFF);
	receive(client);
	OK(rdma_post_ud_send(client, NULL, "hello", 6, NULL, IBV_SEND_INLINE, ibv_create_ah(client->pd, &found->ah_attr), found->qp_num));
	WANT(status(rdma_get_recv_comp, client) == IBV_WC_SUCCESS && !strcmp(inbox + sizeof(struct ibv_grh), "hello"));
	rdma_destroy_qp(client); // while it is a member
}

static struct rdma_cm_event *joined(enum rdma_cm_mc_join_flags flags)
{
	struct rdma_cm_id *id = with_qp(resolved("127.0.0.1", 0, RDMA_PS_UDP));
	receive(id);
	OK(rdma_join_multicast_ex(id, &(struct rdma_cm_join_mc_attr_ex){
		RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, flags, address("239.1.2.4", 0)}, NULL));
	return NEXT(client_events, MULTICAST_JOIN);
}

static void send_only(void)
{
	struct rdma_cm_event *sender = joined(RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER), *member = joined(RDMA_MC_JOIN_FLAG_FULLMEMBER);
	struct rdma_ud_param *group = &sender->param.ud;
	OK(rdma_post_ud_send(sender->id, NULL, "hello", 6, NULL, IBV_SEND_INLINE, ibv_create_ah(sender->id->pd, &group->ah_attr), group->qp_num));
	WANT(status(rdma_get_recv_comp, member->id) == IBV_WC_SUCCESS && !strcmp(inbox + sizeof(struct ibv_grh), "hello"));
	usleep(50000);
	WANT(ibv_poll_cq(sender->id->recv_cq, 1, &(struct ibv_wc){0}) == 0);
	OK(rdma_leave_multicast(sender->id, address("239.1.2.4", 0)));
}

// It runs with a fault that fails the second send.
static void faulty(void)
{
	struct rdma_conn_param no_retries = {0};
	struct rdma_cm_id *client = dial(listening("127.0.0.1", RDMA_PS_TCP), &no_retries), *server = accepted(NULL);
	receive(server);
	say(client->qp);
	heard(server);
	WANT(status(rdma_get_send_comp, client) == IBV_WC_SUCCESS);
	say(client->qp);
	WANT(status(rdma_get_send_comp, client) != IBV_WC_SUCCESS);
	SKIP(client_events, DISCONNECTED);
	SKIP(server_events, DISCONNECTED);
}

// Debian 12's header and library lack these calls.
static void newer_calls(void)
{
	const int addrinfo_resolved = 16, user = 18;
	int (*resolve)(struct rdma_cm_id *, const char *, const char *, void *) = dlvsym(RTLD_DEFAULT, "rdma_resolve_addrinfo", "RDMACM_1.4");
	int (*fetch)(struct rdma_cm_id *, struct rdma_addrinfo **) = dlvsym(RTLD_DEFAULT, "rdma_query_addrinfo", "RDMACM_1.4");
	int (*post)(struct rdma_cm_id *, int, int, uint64_t) = dlvsym(RTLD_DEFAULT, "rdma_write_cm_event", "RDMACM_1.4");
	struct rdma_cm_id *id = new_id(client_events, RDMA_PS_TCP);
	struct rdma_addrinfo *info;
	FAILS(fetch(id, &info), ENOENT);
	OK(resolve(id, "127.0.0.1", "7", NULL));
	next(__LINE__, client_events, addrinfo_resolved);
	OK(fetch(id, &info));
	WANT(!memcmp(info->ai_dst_addr, address("127.0.0.1", htons(7)), info->ai_dst_len));
	OK(post(id, user, -3, 1234));
	struct rdma_cm_event *event = next(__LINE__, client_events, user);
	WANT(event->status == -3 && event->param.conn.private_data == (void *)1234);
}

static bool acknowledged;

static void *acknowledge_late(void *event)
{
	usleep(100000);
	__atomic_store_n(&acknowledged, true, __ATOMIC_SEQ_CST);
	OK(rdma_ack_cm_event(event));
	return NULL;
}

static void destroy_waits(void)
{
	pthread_t thread;
	struct rdma_cm_id *id = new_id(client_events, RDMA_PS_TCP);
	OK(rdma_resolve_addr(id, NULL, address("127.0.0.1", htons(1)), 1000));
	struct rdma_cm_event *event = NEXT(client_events, ADDR_RESOLVED);
	OK(rdma_resolve_route(id, 1000));
	OK(pthread_create(&thread, NULL, acknowledge_late, event));
	OK(rdma_destroy_id(id));
	WANT(__atomic_load_n(&acknowledged, __ATOMIC_SEQ_CST) && !readable(client_events, 0));
}

// From now on a small allocation is a mapping of its own, so that using it after free is a fault.
static void unmap_on_free(void)
{
	WANT(mallopt(M_MMAP_THRESHOLD, 0));
	while (malloc_usable_size(calloc(1, 8)) < 1024)
		continue;
}

static void *await_event(void *channel)
{
	struct rdma_cm_event *event;
	FAILS(rdma_get_cm_event(channel, &event), EBADF);
	return NULL;
}

static void channel_destroyed_under_a_waiter(void)
{
	pthread_t thread;
	unmap_on_free();
	struct rdma_event_channel *channel = rdma_create_event_channel();
	OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
	OK(pthread_create(&thread, NULL, await_event, channel));
	usleep(500000);
	rdma_destroy_event_channel(channel);
	for (; pthread_tryjoin_np(thread, NULL); usleep(10000))
		pthread_kill(thread, SIGUSR1);
}

static struct rdma_cm_id *being_rejected;

// librdmacm calls this, which stands for an event thread that runs at the worst moment.
int ibv_destroy_qp(struct ibv_qp *qp)
{
	int (*real)(struct ibv_qp *) = dlsym(RTLD_NEXT, "ibv_destroy_qp");
	int result = real(qp);
	if (being_rejected) {
		WANT(!being_rejected->qp); // or the event would write to freed memory
		rejected(client_events, 28, "");
		being_rejected = NULL;
	}
	return result;
}

// Taking REJECTED updates the identifier's queue pair.
static void qp_destroyed_under_an_event(void)
{
	struct rdma_cm_id *client = resolved("127.0.0.1", rdma_get_src_port(listening("127.0.0.1", RDMA_PS_TCP)), RDMA_PS_TCP);
	OK(rdma_connect(with_qp(client), NULL));
	OK(rdma_destroy_id(request(server_events)));
	being_rejected = client;
	rdma_destroy_qp(client);
	WANT(!being_rejected);
}

// The child dials its parent on a context of its own, and dies.
static void forked(void)
{
	struct rdma_cm_id *listener = listening("127.0.0.1", RDMA_PS_TCP);
	pid_t child = fork();
	if (!child) {
		struct rdma_cm_event *event;
		FAILS(rdma_get_cm_event(server_events, &event), EBADF);
		client_events = rdma_create_event_channel();
		struct rdma_cm_id *client = dial(listener, NULL);
		SKIP(client_events, ESTABLISHED);
		say(client->qp);
		pause();
	}
	struct rdma_cm_id *server = with_qp(request(server_events));
	receive(server);
	OK(rdma_accept(server, NULL));
	SKIP(server_events, ESTABLISHED);
	heard(server);
	OK(kill(child, SIGKILL));
	SKIP(server_events, DISCONNECTED);
	WANT(wait(NULL) == child);
}

static void misuse(void)
{
	struct rdma_cm_id *id = new_id(client_events, RDMA_PS_TCP);
	FAILS(rdma_create_id(client_events, &id, NULL, 5), EINVAL);
	FAILS(rdma_connect(id, NULL), EINVAL);
	FAILS(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .cap = small}), EINVAL);
	FAILS(rdma_bind_addr(id, &(struct sockaddr){.sa_family = AF_UNIX}), EINVAL);
	FAILS(rdma_listen(NULL, 0), EBADF);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(int){0}, sizeof(int)), EINVAL);
	FAILS(rdma_connect(with_qp(resolved("127.0.0.1", htons(1), RDMA_PS_TCP)), &(struct rdma_conn_param){.initiator_depth = 200}), EINVAL);
	FAILS(rdma_disconnect(id), EINVAL);
	FAILS(rsocket(AF_INET, SOCK_STREAM, 0), EOPNOTSUPP);
	FAILS(rdma_get_remote_ece(id, &(struct ibv_ece){0}), EOPNOTSUPP);
}

int main(int argc, char **argv)
{
#define CASE(name) {#name, name}
	static const struct {
		const char *name;
		void (*run)(void);
	} cases[] = {
		CASE(channels), CASE(addresses), CASE(early_request), CASE(rejects), CASE(terms), CASE(disconnects), CASE(own_qp),
		CASE(no_qp), CASE(shared_queue), CASE(datagrams), CASE(destroy_waits), CASE(forked), CASE(newer_calls), CASE(misuse),
		CASE(brief_visits), CASE(send_only), CASE(faulty), CASE(channel_destroyed_under_a_waiter), CASE(qp_destroyed_under_an_event),
	};
	WANT(argc == 2 && (client_events = rdma_create_event_channel()) && (server_events = rdma_create_event_channel()));
	for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
		if (!strcmp(argv[1], cases[i].name)) {
			cases[i].run();
			return 0;
		}
	}
	fail(__LINE__, "a case");
}
