"""Runs itself behind the command in its arguments, on a terminal, and types a line and Ctrl-C."""
import os
import pty
import signal
import sys

if len(sys.argv) == 1:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    line = input()
    print("ready", flush=True)
    signal.sigwait([signal.SIGINT])
    count = 1
    while signal.sigtimedwait([signal.SIGINT], 0.5):
        count += 1
    print(f"read {line}, and got {count} SIGINT")
    sys.exit()

pid, terminal = pty.fork()
if pid == 0:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execvp(sys.argv[1], sys.argv[1:] + [sys.executable, __file__])
os.write(terminal, b"hello\n")
with open(terminal) as screen:
    for line in screen:
        print(line, end="")
        if "ready" in line:
            os.write(terminal, b"\x03")
        if "SIGINT" in line:
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
