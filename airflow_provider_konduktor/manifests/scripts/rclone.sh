# shellcheck shell=sh disable=SC3040 # BusyBox has pipefail.
# For the scripts that use buckets. Run by itself, in rclone's image, it copies rclone into the pod.

set -o pipefail
label=
home=${0%/job/*}
state=$home/state
# The task's image may have no certificates of its own.
export SSL_CERT_DIR="$state/rclone/certs:${SSL_CERT_DIR:-/etc/ssl/certs}"

say() {
    printf 'konduktor: %s\n' "$*"
}

rclone() {
    "$state/rclone/rclone" --config=/dev/null --contimeout=20s --retries-sleep=3s "$@"
}

# A short answer soon, where there is nothing yet to lose.
ask() {
    rclone --retries=1 --retries-sleep=0 --low-level-retries=4 "$@"
}

# With a line of progress each minute, which also keeps a long one from looking like a stall.
transfer() {
    rclone --transfers=8 --stats=1m --stats-one-line --stats-log-level=NOTICE "$@" 2>&1 | while read -r line; do
        case $line in
            '' | *', 100%, '* | *'0 B / 0 B, '*) ;;
            *) say "${label:+$label: }${line#* * }" ;;
        esac
    done
}

if [ "${0##*/} $1" = "rclone.sh install" ]; then
    mkdir -p "$state/rclone/certs" && cp "$(unset -f rclone && command -v rclone)" "$state/rclone/rclone" || exit
    for file in /etc/ssl/certs/ca-certificates.crt "$home/job/authority.pem"; do
        [ ! -e "$file" ] || cat "$file" >"$state/rclone/certs/${file##*/}" || exit
    done
fi
