#!/bin/sh
# Sends a rank's output folder to the job's place in the bucket. This runs in the helper image's BusyBox.

# shellcheck source=rclone.sh
. "${0%/*}/rclone.sh"
folder=$home/output
place=$_KONDUKTOR_OUTPUTS
rank=$_KONDUKTOR_RANK

# Before the work, and not after three days of it.
prove() {
    : >"$state/trial"
    if ! ask --quiet copyto --no-check-dest "$state/trial" "$place/.konduktor-trial-$rank"; then
        say "this pod cannot write to $place. Give its service account that right, or give the storage" \
            "connection keys that have it"
        return 1
    fi
    ask --quiet deletefile "$place/.konduktor-trial-$rank" || say "this pod cannot delete in $place, so a file of ours stays"
}

# An earlier run's files must not be taken for this one's. No other rank runs until rank 0 has done this.
clear_earlier() {
    ask --quiet delete --exclude='/.konduktor-trial-*' "$place" || say "an earlier run's files may still be in $place"
}

send() {
    # Days of work are at stake, so an outage of the bucket gets some minutes.
    transfer --copy-links --retries="${RCLONE_RETRIES:-10}" --retries-sleep=10s "$@"
}

upload() {
    find "$folder" -type l | while IFS= read -r link; do
        [ -e "$link" ] || { say "$link is left out, since it points to nothing" && rm "$link"; }
    done
    [ -n "$(ls -A "$folder")" ] || return 0
    if [ "$rank" = 0 ]; then
        send copy --ignore-times "$folder" "$place"
    elif [ "$_KONDUKTOR_GANG_SIZE" = 1 ]; then
        send copy --ignore-times --exclude=/result.json "$folder" "$place"
    else
        send copy --ignore-existing --exclude=/result.json "$folder" "$place" && keep_differing
    fi || ! say "the outputs could not be uploaded to $place" || return
    say "uploaded the outputs to $place"
}

compare() {
    transfer check --copy-links --one-way --differ "$state/differing" "$@" "$folder" "$place" >/dev/null
}

# Rank 0 has ended, so its files are there. One of ours by the same name goes beside it.
keep_differing() {
    compare --exclude=/result.json && return
    [ -s "$state/differing" ] || return
    # An encrypted object's checksum is not that of its content.
    mv "$state/differing" "$state/suspects"
    compare --download --files-from-raw "$state/suspects" && return
    [ -s "$state/differing" ] || return
    say "another rank wrote $(head -n 1 "$state/differing") too, so this rank's goes under $place/rank-$rank"
    send copy --files-from-raw "$state/differing" "$folder" "$place/rank-$rank"
}

"$@"
