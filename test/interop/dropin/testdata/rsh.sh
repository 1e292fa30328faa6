#!/bin/sh
# Stands in for ssh HOST COMMAND: hands the command to a shell that waits on the
# other host, so that nobody needs the privilege to enter a namespace.
shift
echo "$*" >"$RSH_FIFO"
