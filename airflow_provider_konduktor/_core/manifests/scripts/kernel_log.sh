#!/bin/busybox sh
# shellcheck shell=busybox
# Prints the GPU driver's lines from this node's kernel log, which is the file $KERNEL_LOG or else dmesg.
set -eo pipefail

read_log() {
    if [ -n "$KERNEL_LOG" ]; then cat "$KERNEL_LOG"; else /bin/dmesg; fi
}

# Keep the last 20 lines of each kind, so that a flood of one error does not hide another.
read_log | awk '$0 ~ ENVIRON["KERNEL_PATTERN"] { print substr($0, 1, 1000) }' | tac | awk '
    {
        kind = match($0, /S?Xid \([^)]*\): [0-9]+/) ? substr($0, RSTART, RLENGTH) : ""
        if (kind == "" && match($0, ENVIRON["KERNEL_PATTERN"])) kind = substr($0, RSTART, RLENGTH)
        if (count[kind, $0 ~ / Fatal/]++ < 20) print
    }
' | tac
