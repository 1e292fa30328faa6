"""Checks what Weft promises beyond Linux, or instead of it, about close, exit and fork.

Usage: afrds_ends.py OWN_IPV4 SILENT_IPV4, where nobody has the second address.
"""

import errno
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time

OWN, SILENT = sys.argv[1:]


def bound(port):
    s = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    s.bind((OWN, port))
    return s


def fails(code, call):
    try:
        call()
    except OSError as e:
        assert e.errno == code, e
    else:
        raise AssertionError(f"no {errno.errorcode[code]}")


def in_child(action):
    if os.fork() == 0:
        action()
        os._exit(0)


def inherited():
    with bound(4000) as s:
        s.sendto(b"the parent's", (OWN, 4000))

        def child():
            fails(errno.EBADF, lambda: s.recv(99))
            fails(errno.EBADF, lambda: s.sendto(b"x", (OWN, 4000)))
            assert select.select([s], [], [], 30)[0]
            s.close()

        in_child(child)
        assert os.wait()[1] == 0
        subprocess.run(["true"], check=True)  # which closes every descriptor after a vfork
        assert s.recv(99) == b"the parent's"


def exit_delivers():
    """The receiver reads only after a pause, by when most are still with a sender that is exiting."""
    with bound(4000) as s:
        s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 10000)
        for closes in False, True:

            def child():
                out = bound(0)
                out.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 200000)
                for i in range(190):
                    out.sendto(bytes([i]) * 1000, (OWN, 4000))
                out.close() if closes else out.detach()

            in_child(child)
            select.select([s], [], [])
            time.sleep(0.3)
            for i in range(190):
                assert s.recv(1000) == bytes([i]) * 1000
            assert os.wait()[1] == 0


def sleeps_in_receive(thread):
    """Python's locks and Go's wait on other values, or by other operations, than a socket's odd ticket."""
    futex_wait_bitset_private = "0x89"
    with open(f"/proc/self/task/{thread.native_id}/syscall") as f:
        call = f.read().split()
    return call[2:3] == [futex_wait_bitset_private] and int(call[3], 16) % 2 == 1


def close_ends_a_receive():
    s, outcome = bound(4000), []
    reader = threading.Thread(target=lambda: outcome.append(fails(errno.EBADF, lambda: s.recv(1))))
    reader.start()
    while not sleeps_in_receive(reader):
        assert reader.is_alive()
        time.sleep(0.01)
    s.close()
    reader.join()
    assert outcome


def peer_is_gone():
    with bound(4000) as s:
        for _ in range(1000):
            s.sendto(bytes(1000), (OWN, 4999))
        s.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 50000))
        fails(errno.ETIMEDOUT, lambda: [s.sendto(bytes(1000), (SILENT, 4000)) for _ in range(1000)])
    bound(4000).close()


for check in inherited, exit_delivers, close_ends_a_receive, peer_is_gone:
    check()
