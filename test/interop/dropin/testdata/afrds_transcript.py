"""Prints what AF_RDS sockets do, in words that are the same on any host.

Usage: afrds_transcript.py OWN_IPV4 SILENT_IPV4, where nobody has the second address.
"""

import ctypes
import errno
import fcntl
import os
import select
import signal
import socket
import struct
import sys
import termios
import threading
import time

OWN, SILENT = sys.argv[1:]
SOL_RDS, CANCEL_SENT_TO, FREE_MR, GET_MR, RECVERR, CONG_MONITOR, TRANSPORT = 276, 1, 3, 2, 5, 6, 8
SO_TIMESTAMP, SETTOS, GETTOS = 29, 0x89E0, 0x89E1
PATIENCE = 30
libc = ctypes.CDLL(None, use_errno=True)


def show(what, call):
    try:
        outcome = repr(call())
    except OSError as e:
        outcome = errno.errorcode[e.errno]
    print(f"{what}: {outcome}".replace(OWN, "OWN"), flush=True)


def c(function, *args):
    result = getattr(libc, function)(*args)
    if result < 0:
        raise OSError(ctypes.get_errno(), function)
    return result


def rds(flags=0):
    return socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET | flags)


def bound(port, ip=OWN):
    s = rds()
    s.setsockopt(SOL_RDS, CONG_MONITOR, 1)  # or Linux polls as readable at any peer's news
    s.bind((ip, port))
    return s


def name4(ip, port, family=socket.AF_INET):
    return struct.pack("H", family) + struct.pack("!H4s8x", port, socket.inet_aton(ip))


def name6(ip, port):
    return struct.pack("H", socket.AF_INET6) + struct.pack("!H4x16s4x", port, socket.inet_pton(socket.AF_INET6, ip))


def raw_name(function, s, room=128):
    name, length = ctypes.create_string_buffer(128), ctypes.c_int(room)
    c(function, s.fileno(), name, ctypes.byref(length))
    return length.value, name.raw[: length.value].hex()


def timeval(seconds):
    return struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))


def events(s, mask=select.POLLIN | select.POLLOUT, wait=0):
    p = select.poll()
    p.register(s, mask)
    return sum(ready for _, ready in p.poll(wait * 1000))


def arrival(s):
    assert events(s, select.POLLIN, PATIENCE), "nothing arrived"


def later(action):
    thread = threading.Timer(0.1, action)
    thread.start()
    return thread


def creation():
    show("stream", lambda: socket.socket(socket.AF_RDS, socket.SOCK_STREAM))
    show("protocol", lambda: socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET, 1))
    for flags in 0, socket.SOCK_NONBLOCK, socket.SOCK_CLOEXEC:
        fd = c("socket", socket.AF_RDS, socket.SOCK_SEQPACKET | flags, 0)
        show(f"flags {flags:#x}", lambda: (os.get_blocking(fd), os.get_inheritable(fd), os.fstat(fd).st_mode >> 12))
        os.close(fd)
    with rds() as s:
        show("unbound name", lambda: raw_name("getsockname", s))
        show("unbound peer", s.getpeername)
        show("unbound send", lambda: s.sendto(b"x", (OWN, 4000)))
        show("unbound receive", lambda: s.recv(1, socket.MSG_DONTWAIT))
        show("unbound poll", lambda: events(s, select.POLLOUT))
        show("listen", s.listen)
        show("accept", s.accept)
        show("shutdown", lambda: s.shutdown(socket.SHUT_RDWR))


def binding():
    with rds() as s, bound(4000):
        for addr in ("0.0.0.0", 4001), ("224.0.0.1", 4001), ("255.255.255.255", 4001), (SILENT, 4001), (OWN, 1), (OWN, 4000):
            show(f"bind {addr}".replace(SILENT, "SILENT"), lambda: s.bind(addr))
        show("bind short", lambda: c("bind", s.fileno(), name4(OWN, 4001), 8))
        show("bind family", lambda: c("bind", s.fileno(), name4(OWN, 4001, socket.AF_RDS), 16))
        show("bind ::", lambda: c("bind", s.fileno(), name6("::", 4001), 28))
        show("bind any port", lambda: (s.bind((OWN, 0)), s.getsockname()[1] > 1))
        show("bind twice", lambda: s.bind((OWN, 4001)))
    show("bind after close", lambda: bound(4000).close())
    with rds() as s, rds() as mapped:
        show("bind ::1", lambda: c("bind", s.fileno(), name6("::1", 4000), 28))
        show("its name", lambda: raw_name("getsockname", s))
        show("its name, cut", lambda: raw_name("getsockname", s, 4))
        show("to itself", lambda: c("sendto", s.fileno(), b"six", 3, 0, name6("::1", 4000), 28))
        source, length = ctypes.create_string_buffer(28), ctypes.c_int(28)
        c("recvfrom", s.fileno(), None, 0, 0, source, ctypes.byref(length))
        show("from itself", lambda: (length.value, source.raw.hex()))
        show("to IPv4", lambda: s.sendto(b"x", (OWN, 4000)))
        show("bind mapped", lambda: (c("bind", mapped.fileno(), name6("::ffff:" + OWN, 4002), 28), mapped.getsockname()))


def connecting():
    with rds() as a, bound(4001) as b, bound(4002) as stranger:
        show("connect wildcard", lambda: a.connect(("0.0.0.0", 4001)))
        show("connect multicast", lambda: a.connect(("224.0.0.1", 4001)))
        show("connect family", lambda: c("connect", a.fileno(), name4(OWN, 4001, socket.AF_UNSPEC), 16))
        show("connect ff02::1", lambda: c("connect", a.fileno(), name6("ff02::1", 4001), 28))
        show("connect", lambda: (a.connect((OWN, 4001)), a.getsockname(), a.getpeername()))
        a.bind((OWN, 4000))
        show("send", lambda: (a.send(b"hello"), b.recvfrom(9)))
        show("send unconnected", lambda: b.send(b"x"))
        show("from a stranger", lambda: (stranger.sendto(b"hi", (OWN, 4000)), a.recvfrom(9)))
        show("write", lambda: os.write(a.fileno(), b"x"))
        show("writev", lambda: os.writev(a.fileno(), [b"x", b"y"]))
        a.send(b"read me")
        show("read nothing", lambda: c("read", b.fileno(), None, 0))
        show("read", lambda: os.read(b.fileno(), 99))
        a.send(b"scattered")
        parts = [bytearray(4), bytearray(9)]
        show("readv", lambda: (os.readv(b.fileno(), parts), parts))
        batches(a, b)


def batches(a, b):
    bufs = [ctypes.create_string_buffer(b"abc", 4) for _ in range(3)]
    parts = [ctypes.create_string_buffer(struct.pack("PN", ctypes.addressof(buf), 3)) for buf in bufs]
    headers = ctypes.create_string_buffer(b"".join(struct.pack("16xPN32x", ctypes.addressof(p), 1) for p in parts))
    show("sendmmsg 2", lambda: c("sendmmsg", a.fileno(), headers, 2, 0))
    show("sendmmsg 1", lambda: c("sendmmsg", a.fileno(), headers, 1, 0))
    a.send(b"de")
    show("recvmmsg", lambda: c("recvmmsg", b.fileno(), headers, 2, 0, None))
    show("its lengths", lambda: struct.unpack_from("56xI60xI", headers))
    a.send(b"f")
    show("recvmmsg for one", lambda: (c("recvmmsg", b.fileno(), headers, 3, 0x10000, None), bufs[0].value))
    show("recvmmsg of none", lambda: c("recvmmsg", b.fileno(), headers, 3, socket.MSG_DONTWAIT, None))


def datagrams():
    to = (OWN, 4001)
    with bound(4000) as a, bound(4001) as b:
        a.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 100000)
        for size in 0, 1, 1000, 40000, 100000:
            data = os.urandom(size)
            show(f"{size} bytes", lambda: (a.sendto(data, to), b.recv(200000) == data))
        show("too long", lambda: a.sendto(bytes(100001), to))
        for flag in "MSG_OOB", "MSG_MORE", "MSG_NOSIGNAL":
            show(flag, lambda: a.sendto(b"x", getattr(socket, flag), to))
        show("to wildcard", lambda: a.sendto(b"x", ("0.0.0.0", 4001)))
        show("gather", lambda: a.sendmsg([b"01234", b"", b"56789"], [], 0, to))
        show("peek", lambda: b.recvmsg(4, 0, socket.MSG_PEEK))
        show("peek length", lambda: c("recv", b.fileno(), None, 0, socket.MSG_PEEK | socket.MSG_TRUNC))
        show("truncate", lambda: b.recvmsg(6))
        show("the rest is gone", lambda: b.recv(9, socket.MSG_DONTWAIT))
        show("receive urgent", lambda: b.recv(9, socket.MSG_OOB))
        show("receive errors", lambda: b.recv(9, socket.MSG_ERRQUEUE))
        show("ping", lambda: (a.sendto(b"ping", (OWN, 0)), a.recvfrom(9)))
        show("to nobody", lambda: a.sendto(b"x", (OWN, 4999)))
        show("unknown control", lambda: a.sendmsg([b"x"], [(SOL_RDS, 99, b"")], 0, to))
        show("unknown cookie", lambda: a.sendmsg([b"x"], [(SOL_RDS, 2, bytes(range(8)))], 0, to))
        show("short transfer", lambda: a.sendmsg([b"x"], [(SOL_RDS, 1, bytes(8))], 0, to))
        show("foreign control", lambda: (a.sendmsg([b"x"], [(socket.IPPROTO_IP, 1, bytes(4))], 0, to), b.recv(9)))
        b.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1)
        a.sendto(b"when", to)
        ((level, kind, stamp),) = b.recvmsg(9, 99)[1]
        show("timestamp", lambda: (level, kind, abs(struct.unpack("ll", stamp)[0] - time.time()) < PATIENCE))
        show("no room for it", lambda: (a.sendto(b"when", to), b.recvmsg(9)))
    with bound(4000, "127.0.0.1") as a:
        for i in range(2000):
            a.sendto(i.to_bytes(1000, "big"), ("127.0.0.1", 4000))
        show("loopback holds much", lambda: all(int.from_bytes(a.recv(1000), "big") == i for i in range(2000)))


def options():
    with rds() as s:
        for option in "SO_TYPE", "SO_DOMAIN", "SO_PROTOCOL", "SO_ERROR", "SO_ACCEPTCONN":
            show(option, lambda: s.getsockopt(socket.SOL_SOCKET, getattr(socket, option)))
        for option, value in ("SO_SNDBUF", 50000), ("SO_RCVBUF", 60000), ("SO_REUSEADDR", 1), ("SO_RCVTIMEO", timeval(2.5)):
            s.setsockopt(socket.SOL_SOCKET, getattr(socket, option), value)
            show(option, lambda: s.getsockopt(socket.SOL_SOCKET, getattr(socket, option), 16))
        show("bad timeout", lambda: s.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 10**6)))
        show("short buffer size", lambda: s.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, b"x"))
        show("other level", lambda: s.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, 0))
        show("unknown option", lambda: s.setsockopt(SOL_RDS, 99, 0))
        show("RECVERR", lambda: (s.setsockopt(SOL_RDS, RECVERR, 7), s.getsockopt(SOL_RDS, RECVERR)))
        show("short RECVERR", lambda: s.setsockopt(SOL_RDS, RECVERR, b"x"))
        show("get CONG_MONITOR", lambda: s.getsockopt(SOL_RDS, CONG_MONITOR))
        show("unbound cancel", lambda: s.setsockopt(SOL_RDS, CANCEL_SENT_TO, name4(OWN, 4000)))
        show("unbound GET_MR", lambda: s.setsockopt(SOL_RDS, GET_MR, bytes(32)))
        show("short GET_MR", lambda: s.setsockopt(SOL_RDS, GET_MR, bytes(8)))
        show("unknown FREE_MR", lambda: s.setsockopt(SOL_RDS, FREE_MR, bytes(range(16))))
        show("no transport", lambda: s.getsockopt(SOL_RDS, TRANSPORT))
        for transport in 9, 1, 2, 2:
            show(f"transport {transport}", lambda: s.setsockopt(SOL_RDS, TRANSPORT, transport))
        show("bind elsewhere", lambda: s.bind((SILENT, 4000)))
        show("set TOS", lambda: fcntl.ioctl(s, SETTOS, b"\4"))
        show("get TOS", lambda: fcntl.ioctl(s, GETTOS, b"\7"))
        show("FIONREAD", lambda: fcntl.ioctl(s, termios.FIONREAD, bytes(4)))
    for ip in OWN, "127.0.0.1":
        with bound(4000, ip) as s:
            show(f"transport of {ip}", lambda: s.getsockopt(SOL_RDS, TRANSPORT))


def descriptors():
    with bound(4000) as a:
        b = bound(4001)
        copies = [c("dup", b.fileno()), os.dup2(b.fileno(), 100), os.dup2(b.fileno(), 101, False), fcntl.fcntl(b, fcntl.F_DUPFD, 102)]
        b.close()
        for i, fd in enumerate(copies):
            show(f"copy {i}", lambda: (a.sendto(b"copy", (OWN, 4001)), os.read(fd, 9)))
        fcntl.fcntl(100, fcntl.F_SETFL, os.O_NONBLOCK)
        show("flags are shared", lambda: os.read(101, 9))
        with open("/dev/zero", "rb") as zero:
            os.dup2(zero.fileno(), copies[0])
        show("replaced", lambda: os.read(copies[0], 2))
        os.close(copies[0])
        show("copies hold the port", lambda: bound(4001))
        c("close_range", 100, 102, 0)
        show("closed", lambda: os.read(100, 9))
        show("the port is free", lambda: bound(4001).close())


def blocking():
    with bound(4000) as a, bound(4001) as b:
        buf = ctypes.create_string_buffer(9)
        later(lambda: a.sendto(b"late", (OWN, 4001)))
        show("wait", lambda: b.recv(9))
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        show("signal", lambda: c("recv", b.fileno(), buf, 9, 0))
        signal.siginterrupt(signal.SIGALRM, False)
        later(lambda: a.sendto(b"later", (OWN, 4001)))
        show("SA_RESTART", lambda: c("recv", b.fileno(), buf, 9, 0))
        signal.setitimer(signal.ITIMER_REAL, 0)
        b.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval(0.05))
        start = time.monotonic()
        show("timeout", lambda: b.recv(9))
        show("not early", lambda: time.monotonic() - start > 0.04)
        b.setblocking(False)
        show("FIONBIO", lambda: b.recv(9))


def polling():
    to = (OWN, 4001)
    with bound(4000) as a, bound(4001) as b, select.epoll() as level, select.epoll() as edge:
        show("idle", lambda: events(b))
        for name, wait in ("poll", lambda: events(b, select.POLLIN, PATIENCE)), ("select", lambda: len(select.select([b], [], [], PATIENCE)[0])):
            later(lambda: a.sendto(b"first", to))
            b.recv(9)  # polling must work after a receive that has slept
            later(lambda: (a.sendto(b"1", to), a.sendto(b"2", to)))
            show(name, lambda: (wait(), b.recv(9), wait(), b.recv(9), events(b)))
        level.register(b, select.EPOLLIN)
        edge.register(b, select.EPOLLIN | select.EPOLLET)
        for _ in range(2):
            a.sendto(b"x", to)
            show("epoll", lambda: [len(e.poll(wait)) for wait in (PATIENCE, 0) for e in (level, edge)])
            show("drained", lambda: (b.recv(9), level.poll(0), edge.poll(0)))


def fill(s, to, until):
    """Sends until that error, and returns how many datagrams were accepted."""
    sent, deadline = 0, time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        try:
            s.sendto(bytes(4000), socket.MSG_DONTWAIT, to)
            sent += 1
        except OSError as e:
            if e.errno == until:
                return sent
            assert e.errno == errno.EAGAIN, e
            events(s, select.POLLOUT, 0.01)
    raise AssertionError("never refused")


def congestion():
    to = (OWN, 4001)
    with bound(4000) as a, bound(4001) as b, bound(4002) as other:
        b.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 20000)
        sent = fill(a, to, errno.ENOBUFS)
        show("other ports are open", lambda: (a.sendto(b"x", socket.MSG_DONTWAIT, (OWN, 4002)), other.recv(9)))
        show("nothing is lost", lambda: all(len(b.recv(4000)) == 4000 for _ in range(sent)))
        arrival(a)
        show("monitor", lambda: a.recvmsg(9, 99))
        show("only once", lambda: (events(a, select.POLLIN), a.recv(9, socket.MSG_DONTWAIT)))
        a.setsockopt(SOL_RDS, CONG_MONITOR, 0)
        sent = fill(a, to, errno.ENOBUFS)
        reader = later(lambda: [b.recv(4000) for _ in range(sent + 1)])
        show("a blocking send waits", lambda: a.sendto(b"x", to))
        reader.join()
        for _ in range(fill(a, to, errno.ENOBUFS)):
            b.recv(4000)
        show("without the monitor", lambda: events(a, select.POLLIN, PATIENCE))
        show("which is only a hint", lambda: a.recv(9, socket.MSG_DONTWAIT))


def full():
    with bound(4000) as a, select.epoll() as edge:
        a.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 10000)
        edge.register(a, select.EPOLLOUT | select.EPOLLET)
        show("writable", lambda: len(edge.poll(0)))
        show("room for", lambda: fill(a, (SILENT, 4000), errno.EAGAIN))
        show("full", lambda: (events(a), edge.poll(0)))
        show("cancel nothing", lambda: a.setsockopt(SOL_RDS, CANCEL_SENT_TO, b""))
        a.setsockopt(SOL_RDS, CANCEL_SENT_TO, name4(SILENT, 4000))
        show("cancelled", lambda: (events(a), len(edge.poll(PATIENCE))))


def forking():
    with rds() as early, bound(4000) as a:
        early.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 12345)
        if os.fork() == 0:
            early.bind((OWN, 4001))
            early.sendto(b"%d" % early.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF), (OWN, 4000))
            os._exit(0)
        show("bound in a child", lambda: (a.recvfrom(9), os.wait()[1]))
        show("and so not again", lambda: early.bind((OWN, 4002)))


for part in creation, binding, connecting, datagrams, options, descriptors, blocking, polling, congestion, full, forking:
    print("#", part.__name__)
    part()
print("done")
