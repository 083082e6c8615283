# shellcheck shell=sh disable=SC3040 # BusyBox has pipefail.
# Defines the rclone wrappers for the scripts that use buckets. An init container from rclone's image runs it
# as `rclone.sh install`, which copies rclone into the pod.

set -o pipefail
log_label=
# A script that retries failed requests by itself sets this to empty.
retry_outages=yes
home=${0%/job/*}
state=$home/state
# The task's image may have no certificates of its own.
export SSL_CERT_DIR="$state/rclone/certs:${SSL_CERT_DIR:-/etc/ssl/certs}"

# shellcheck source=outage.sh
. "$home/job/outage.sh"
# Descriptor 4 reaches the log even when a caller captures the output.
exec 4>&1

log() {
    printf 'konduktor: %s\n' "$*"
}

rclone_once() {
    "$state/rclone/rclone" --config=/dev/null --contimeout=20s --retries-sleep=3s "$@"
}

# Runs rclone, and retries while the bucket is unreachable, for up to job_config.setup_seconds.
rclone() (
    [ -n "$retry_outages" ] || { rclone_once "$@"; exit; }
    errors=$(mktemp -p "$state") || exit
    trap 'rm -f "$errors"' EXIT
    give_up_at='' pause=1
    while :; do
        { rclone_once "$@" 2>&1 >&3 | tee "$errors" >&2; } 3>&1 && exit
        code=$?
        is_outage "$(grep 'Failed to' "$errors" | tail -n 1)" || exit "$code"
        give_up_at=${give_up_at:-$(($(date +%s) + _KONDUKTOR_BUCKET_SECONDS))}
        if [ "$(date +%s)" -ge "$give_up_at" ]; then
            log "the bucket could not be reached for $_KONDUKTOR_BUCKET_SECONDS s (job_config.setup_seconds)" >&4
            : >"$state/unreachable"
            exit "$code"
        fi
        log "the bucket cannot be reached. Trying again in $pause s" >&4
        sleep "$pause"
        pause=$((pause < 16 ? pause * 2 : 30))
    done
)

# Runs rclone with few retries of its own, so that a refusal is reported quickly.
rclone_quick() {
    rclone --retries=1 --retries-sleep=0 --low-level-retries=4 "$@"
}

# Runs rclone with a line of progress each minute, which also keeps a long transfer from counting as a stall.
transfer() {
    rclone --transfers=8 --stats=1m --stats-one-line --stats-log-level=NOTICE "$@" 2>&1 | while read -r line; do
        case $line in
            '' | *', 100%, '* | *'0 B / 0 B, '*) ;;
            *) log "${log_label:+$log_label: }${line#* * }" ;;
        esac
    done
}

if [ "${0##*/} $1" = "rclone.sh install" ]; then
    mkdir -p "$state/rclone/certs" && cp "$(unset -f rclone && command -v rclone)" "$state/rclone/rclone" || exit
    for file in /etc/ssl/certs/ca-certificates.crt "$home/job/authority.pem"; do
        [ ! -e "$file" ] || cat "$file" >"$state/rclone/certs/${file##*/}" || exit
    done
fi
