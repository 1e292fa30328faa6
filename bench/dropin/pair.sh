# pair.sh ADDRESS PORT SERVER_CPUS CLIENT_CPUS COMMAND...
# Runs a perftest server and its client in the lab's guest. It prints the
# client's output, and the server's only after a failure.
address=$1 port=$2 server_cpus=$3 client_cpus=$4
shift 4
log=$TMPDIR/server-$port.log

fail() {
	echo "the server printed:"
	cat "$log"
	kill "$server" 2>/dev/null
	exit 1
}

# Weft and siw listen on TCP. Only the kernel's connection manager knows of rxe's listener.
listening() {
	grep -qE "$(printf ':%04X 0+:0000 0A' "$port")" /proc/net/tcp /proc/net/tcp6 ||
		[[ $(rdma resource show cm_id) == *LISTEN*:$port* ]]
}

taskset -c "$server_cpus" "$@" -p "$port" >"$log" 2>&1 &
server=$!
until listening; do
	kill -0 "$server" 2>/dev/null || fail
done
taskset -c "$client_cpus" "$@" -p "$port" "$address" 2>&1 || fail
wait "$server" || fail
