#!/bin/sh
# Mounts buckets for the task's container. `serve` and `has_started` run in rclone's image, as a privileged
# sidecar, so they run nothing from a folder that the task can write, and only make folders in one.

home=${0%/job/*}
state=$home/state
cache=$home/cache
tab=$(printf '\t')

# shellcheck source=outage.sh
. "$home/job/outage.sh"

say() {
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

# The runtime cannot start this container again over a dead mount, so rclone is started again here.
keep_mounted() {
    until [ -e "$cache/leaving" ]; do
        # rclone would mount a bucket that it cannot read, and fail only at the first use.
        if problem=$(rclone lsf --config=/dev/null --retries=1 --low-level-retries=4 --max-depth=1 "$2" 2>&1 >/dev/null); then
            mount_once "$@"
        else
            say "cannot mount $2: $problem"
            is_outage "$problem" || echo "cannot mount $2: $problem" >"$cache/refused"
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

# rclone uploads a file after it is closed, and marks it as dirty until then.
drain() {
    rm -f "$cache/failing"
    while grep -rqs '"Dirty": true' "$cache"/*/vfsMeta; do
        [ ! -e "$cache/failing" ] || return
        sleep 0.2
    done
}

leave() {
    : >"$cache/leaving"
    drain
    while IFS=$tab read -r number _; do
        ! is_mounted "$number" || umount -l "$home/mounts/$number"
    done <"$home/job/mounts"
    exit "$1"
}

serve() {
    trap 'leave 0' TERM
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

# A sidecar that failed would be started again for ever, so the task's container starts, and ends the job.
has_started() {
    is_ready || [ -e "$state/unmounted" ]
}

# The task's side

check() {
    [ -e "$state/unmounted" ] || return 0
    say "this pod cannot list a bucket that it must mount: $(cut -f 2 "$home/job/mounts" | xargs)." \
        "The log of its container konduktor-mounts says why"
    return 1
}

flush() {
    : >"$state/flush"
    # The sidecar tries for as long as the bucket cannot be reached.
    give_up_at=$(($(date +%s) + _KONDUKTOR_BUCKET_SECONDS))
    until [ -e "$state/flushed" ]; do
        if [ -e "$state/unflushed" ] || [ "$(date +%s)" -ge "$give_up_at" ]; then
            say "what was written to a mount could not be uploaded. The log of the container konduktor-mounts says why"
            return 1
        fi
        sleep 0.1
    done
}

"$@"
