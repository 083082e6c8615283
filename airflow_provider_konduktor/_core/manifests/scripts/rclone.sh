# shellcheck shell=sh disable=SC3040 # BusyBox has pipefail.
# For the scripts that use buckets. Run by itself, in rclone's image, it copies rclone into the pod.

set -o pipefail
label=
# Empty where a failed request is simply made again later.
waits_for_the_bucket=yes
home=${0%/job/*}
state=$home/state
# The task's image may have no certificates of its own.
export SSL_CERT_DIR="$state/rclone/certs:${SSL_CERT_DIR:-/etc/ssl/certs}"

# shellcheck source=outage.sh
. "$home/job/outage.sh"
# The log, for lines that a caller must not capture.
exec 4>&1

say() {
    printf 'konduktor: %s\n' "$*"
}

rclone_once() {
    "$state/rclone/rclone" --config=/dev/null --contimeout=20s --retries-sleep=3s "$@"
}

# While the bucket cannot be reached, this tries again, for job_config.setup_seconds.
rclone() (
    [ -n "$waits_for_the_bucket" ] || { rclone_once "$@"; exit; }
    errors=$(mktemp -p "$state") || exit
    trap 'rm -f "$errors"' EXIT
    give_up_at='' pause=1
    while :; do
        { rclone_once "$@" 2>&1 >&3 | tee "$errors" >&2; } 3>&1 && exit
        code=$?
        is_outage "$(grep 'Failed to' "$errors" | tail -n 1)" || exit "$code"
        give_up_at=${give_up_at:-$(($(date +%s) + _KONDUKTOR_BUCKET_SECONDS))}
        if [ "$(date +%s)" -ge "$give_up_at" ]; then
            say "the bucket could not be reached for $_KONDUKTOR_BUCKET_SECONDS s (job_config.setup_seconds)" >&4
            : >"$state/unreachable"
            exit "$code"
        fi
        say "the bucket cannot be reached. Trying again in $pause s" >&4
        sleep "$pause"
        pause=$((pause < 16 ? pause * 2 : 30))
    done
)

# With few tries, so that a refusal is known soon.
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
