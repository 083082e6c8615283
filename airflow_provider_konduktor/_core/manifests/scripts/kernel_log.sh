#!/bin/busybox sh
# shellcheck shell=busybox
# Print the GPU driver's lines of this node's kernel log: dmesg's, or those of the file $KERNEL_LOG.
set -eo pipefail

whole() {
    if [ -n "$KERNEL_LOG" ]; then cat "$KERNEL_LOG"; else /bin/dmesg; fi
}

# Only the last lines of each kind, so that a flood of one hides no other.
whole | awk '$0 ~ ENVIRON["KERNEL_PATTERN"] { print substr($0, 1, 1000) }' | tac | awk '
    {
        kind = match($0, /S?Xid \([^)]*\): [0-9]+/) ? substr($0, RSTART, RLENGTH) : ""
        if (kind == "" && match($0, ENVIRON["KERNEL_PATTERN"])) kind = substr($0, RSTART, RLENGTH)
        if (count[kind, $0 ~ / Fatal/]++ < 20) print
    }
' | tac
