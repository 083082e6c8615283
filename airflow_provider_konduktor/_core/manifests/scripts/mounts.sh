#!/bin/sh
# Mounts buckets for the task's container. $1 is the function to call.
# `serve` and `has_started` run in a privileged sidecar from rclone's image. So they execute nothing from a
# folder that the task can write to, and create only directories there.

home=${0%/job/*}
state=$home/state
cache=$home/cache
tab=$(printf '\t')

# shellcheck source=outage.sh
. "$home/job/outage.sh"

log() {
    printf 'konduktor: %s\n' "$*"
}

is_mounted() {
    grep -q " $home/mounts/$1 fuse" /proc/mounts
}

is_ready() {
    while IFS=$tab read -r number _; do
        is_mounted "$number" || return
    done <"$home/job/mounts"
}

# Restarts rclone whenever it exits, because the runtime cannot restart this container over a dead mount.
keep_mounted() {
    until [ -e "$cache/leaving" ]; do
        # rclone would mount a bucket that it cannot read, and fail only at the first use.
        if error=$(rclone lsf --config=/dev/null --retries=1 --low-level-retries=4 --max-depth=1 "$2" 2>&1 >/dev/null); then
            mount_once "$@"
        else
            log "cannot mount $2: $error"
            is_outage "$error" || echo "cannot mount $2: $error" >"$cache/refused"
        fi
        ! is_mounted "$1" || umount -l "$home/mounts/$1"
        [ -e "$cache/leaving" ] || sleep 5
    done
}

mount_once() {
    rclone mount "$2" "$home/mounts/$1" --config=/dev/null --cache-dir="$cache/$1" --allow-other --allow-non-empty \
        --umask=0 --file-perms=0777 --dir-cache-time=5s --vfs-cache-mode=writes --vfs-write-back=1s \
        --vfs-cache-max-age=1m 2>&1 | while IFS= read -r line; do
        echo "$line"
        is_outage "$line" && continue
        case $line in *'failed to upload try #'[4-9]* | *'failed to upload try #'[1-9][0-9]*) echo "$line" >"$cache/failing" ;; esac
    done
}

# Waits until rclone has uploaded all closed files, which it marks as dirty until then. Fails if uploads fail.
drain() {
    rm -f "$cache/failing"
    while grep -rqs '"Dirty": true' "$cache"/*/vfsMeta; do
        [ ! -e "$cache/failing" ] || return
        sleep 0.2
    done
}

unmount_and_exit() {
    : >"$cache/leaving"
    drain
    while IFS=$tab read -r number _; do
        ! is_mounted "$number" || umount -l "$home/mounts/$number"
    done <"$home/job/mounts"
    exit "$1"
}

serve() {
    trap 'unmount_and_exit 0' TERM
    rm -f "$cache/leaving" "$cache/refused"
    export SSL_CERT_DIR="$home/job:/etc/ssl/certs"
    while IFS=$tab read -r number url; do
        keep_mounted "$number" "$url" &
    done <"$home/job/mounts"
    until is_ready || [ -e "$cache/refused" ]; do
        sleep 0.1
    done
    is_ready || mkdir -p "$state/unmounted"
    while sleep 0.5; do
        if [ -e "$state/flush" ] && [ ! -e "$state/flushed" ] && [ ! -e "$state/unflushed" ]; then
            if drain; then mkdir "$state/flushed"; else mkdir "$state/unflushed"; fi
        fi
    done
}

# The startup probe. It also passes if a mount was refused: Kubernetes would restart a failed sidecar for
# ever, whereas the task's container can fail the job, in `check`.
has_started() {
    is_ready || [ -e "$state/unmounted" ]
}

# These functions run in the task's container, in the helper image's BusyBox.

check() {
    [ -e "$state/unmounted" ] || return 0
    log "this pod cannot list a bucket that it must mount: $(cut -f 2 "$home/job/mounts" | xargs)." \
        "The log of its container konduktor-mounts says why"
    return 1
}

flush() {
    : >"$state/flush"
    # The sidecar retries for as long as the bucket is unreachable, so the time limit is here.
    give_up_at=$(($(date +%s) + _KONDUKTOR_BUCKET_SECONDS))
    until [ -e "$state/flushed" ]; do
        if [ -e "$state/unflushed" ] || [ "$(date +%s)" -ge "$give_up_at" ]; then
            log "what was written to a mount could not be uploaded. The log of the container konduktor-mounts says why"
            return 1
        fi
        sleep 0.1
    done
}

"$@"
