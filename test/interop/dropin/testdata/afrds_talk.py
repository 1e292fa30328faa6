"""Two ends that check each other's datagrams: a ping, an exchange, and a burst that congests.

Usage: afrds_talk.py server OWN | client OWN SERVER
"""

import random
import socket
import sys

PORT, ROUNDS, BURST = 4000, 100, 300
SIZES = 0, 1, 48, 1400, 4097, 70000


def datagram(i):
    return random.Random(i).randbytes(SIZES[i % len(SIZES)])


def expect(s, i):
    data, source = s.recvfrom(100000)
    assert data == datagram(i), f"datagram {i} is wrong, with {len(data)} bytes"
    return source


def serve(s):
    s.settimeout(50)  # so this end polls, and the other does not
    print("ready", flush=True)
    for i in range(ROUNDS):
        client = expect(s, i)
        s.sendto(datagram(i + 1), client)
    for i in range(BURST):
        expect(s, i)
    s.sendto(b"", client)


def call(s, server):
    s.sendto(b"ping", (server, 0))
    assert s.recvfrom(9) == (b"", (server, 0))
    for i in range(ROUNDS):
        s.sendto(datagram(i), (server, PORT))
        assert expect(s, i + 1) == (server, PORT)
    for i in range(BURST):
        s.sendto(datagram(i), (server, PORT))
    s.recv(1)


role, own, *peer = sys.argv[1:]
with socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET) as sock:
    sock.bind((own, PORT if role == "server" else 0))
    {"server": serve, "client": call}[role](sock, *peer)
