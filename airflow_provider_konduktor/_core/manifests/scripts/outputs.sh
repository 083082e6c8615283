#!/bin/sh
# Sends a rank's output folder to the job's place in the bucket. This runs in the helper image's BusyBox.

# shellcheck source=rclone.sh
. "${0%/*}/rclone.sh"
folder=$home/output
place=$_KONDUKTOR_OUTPUTS
rank=$_KONDUKTOR_RANK
# Empty objects by which pods that write to `place` at the same time know of each other.
markers=$place.uploading/$_KONDUKTOR_ATTEMPT

# Before the work, and not after three days of it.
prove() {
    : >"$state/trial"
    if ! ask --quiet copyto --no-check-dest "$state/trial" "$place/.konduktor-trial-$rank"; then
        [ -e "$state/unreachable" ] || say "this pod cannot write to $place. Give its service account that" \
            "right, or give the storage connection keys that have it"
        return 1
    fi
    ask --quiet deletefile "$place/.konduktor-trial-$rank" || say "this pod cannot delete in $place, so a file of ours stays"
}

# An earlier run's files must not be taken for this one's. No other rank runs until rank 0 has done this.
clear_earlier() {
    ask --quiet delete --exclude='/.konduktor-trial-*' "$place" || say "an earlier run's files may still be in $place"
}

# A restart runs a whole queue again, and its pods have no barrier. So each clears unless another has.
join_queue() {
    # Its marker from before a suspension would keep the others waiting.
    ask --quiet deletefile "$markers/upload-$rank" 2>/dev/null
    [ "$_KONDUKTOR_ATTEMPT" != 0 ] || return 0
    marked clear clear_once || return
    wait_for_others clear || say "another pod may still be removing an earlier attempt's files from $place"
}

clear_once() {
    cleared=$(ask --quiet lsf --include=cleared "$markers") || return
    [ -n "$cleared" ] || { clear_earlier && ask --quiet touch "$markers/cleared"; }
}

# Runs a command while a marker of the kind $1 shows that this pod is at work.
marked() {
    marker=$markers/$1-$rank
    shift
    ask --quiet touch "$marker" || return
    "$@"
    set -- $?
    ask --quiet deletefile "$marker" || : >"$state/cannot-delete"
    return "$1"
}

# Waits for the pods that have a marker of the kind $1 now. Fails if they may still be at work.
wait_for_others() {
    [ ! -e "$state/cannot-delete" ] && ask --quiet lsf --include="$1-*" "$markers" >"$state/others" || return
    give_up_at=$(($(date +%s) + _KONDUKTOR_BUCKET_SECONDS))
    while [ -s "$state/others" ]; do
        [ "$(date +%s)" -lt "$give_up_at" ] && sleep 1 && ask --quiet lsf "$markers" >"$state/markers" || return
        grep -Fxf "$state/others" "$state/markers" >"$state/others.left"
        mv "$state/others.left" "$state/others"
    done
}

send() {
    transfer --copy-links --retries="${RCLONE_RETRIES:-10}" --retries-sleep=10s copy "$@"
}

upload() {
    find "$folder" -type l | while IFS= read -r link; do
        [ -e "$link" ] || { say "$link is left out, since it points to nothing" && rm "$link"; }
    done
    [ -n "$(ls -A "$folder")" ] || return 0
    if [ "$rank" = 0 ] && [ -z "$_KONDUKTOR_QUEUE" ]; then
        # The other ranks wait until this one has ended.
        send --ignore-times "$folder" "$place"
    else
        upload_beside_others
    fi || ! say "the outputs could not be uploaded to $place" || return
    say "uploaded the outputs to $place"
}

# Two pods can both find a name free, and both write it. So a pod waits for those that were uploading beside
# it, after which nothing overwrites its names, and then puts what is not there as its own under rank-N.
upload_beside_others() {
    rclone lsf -R --files-only --copy-links "$folder" >"$state/unsent" || return
    # Only rank 0's result.json is the job's.
    set --
    [ "$rank" = 0 ] || set -- --exclude=/result.json
    # rclone would remove an object that another pod has just replaced with one of another size.
    marked upload send --ignore-existing --ignore-size "$@" "$folder" "$place" || return
    ! wait_for_others upload || forget_those_in "$place"
    [ -s "$state/unsent" ] || return 0
    say "another rank writes $(head -n 1 "$state/unsent") too, so this rank's goes under $place/rank-$rank"
    send --ignore-existing --files-from-raw "$state/unsent" "$folder" "$place/rank-$rank" || return
    # A rank may have written to that folder itself.
    forget_those_in "$place/rank-$rank"
    [ ! -s "$state/unsent" ] || send --files-from-raw "$state/unsent" "$folder" "$place/rank-$rank/rank-$rank"
}

# Takes the files that $1 holds with the same content off the list of those unsent.
forget_those_in() {
    # An encrypted object's checksum is not that of its content, so what seems to differ is read.
    for how in --download=false --download; do
        [ -s "$state/unsent" ] || return 0
        : >"$state/same"
        transfer check "$how" --copy-links --one-way --files-from-raw "$state/unsent" --match "$state/same" \
            "$folder" "$1" >/dev/null
        awk 'FILENAME == ARGV[1] { same[$0]; next } !($0 in same)' "$state/same" "$state/unsent" >"$state/unsent.left"
        mv "$state/unsent.left" "$state/unsent"
    done
}

"$@"
