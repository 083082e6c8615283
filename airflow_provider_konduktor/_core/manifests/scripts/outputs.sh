#!/bin/sh
# Uploads a rank's output folder to the job's prefix in the bucket.
# This runs in the helper image's BusyBox. $1 is the function to call.

# shellcheck source=rclone.sh
. "${0%/*}/rclone.sh"
folder=$home/output
destination=$_KONDUKTOR_OUTPUTS
rank=$_KONDUKTOR_RANK
# A bucket has no locks, so each pod keeps an empty marker object here while it changes the destination.
markers=$destination.uploading/$_KONDUKTOR_ATTEMPT

# Writes and deletes a test object, so that a missing permission fails the job before training and not after.
check_write_access() {
    : >"$state/trial"
    if ! rclone_quick --quiet copyto --no-check-dest "$state/trial" "$destination/.konduktor-trial-$rank"; then
        [ -e "$state/unreachable" ] || log "this pod cannot write to $destination. Give its service account that" \
            "right, or give the storage connection keys that have it"
        return 1
    fi
    rclone_quick --quiet deletefile "$destination/.konduktor-trial-$rank" ||
        log "warning: this pod cannot delete in $destination, so its test file .konduktor-trial-$rank remains"
}

# Deletes an earlier attempt's outputs, which would pass for this one's. Rank 0 does this before the barrier.
delete_old_outputs() {
    rclone_quick --quiet delete --exclude='/.konduktor-trial-*' "$destination" ||
        log "an earlier run's files may still be in $destination"
}

# A restart runs a whole work queue again, and its pods have no barrier. So each pod deletes the old outputs
# unless another pod already has.
prepare_queue_pod() {
    # A marker that this pod left before a suspension would keep the other pods waiting.
    rclone_quick --quiet deletefile "$markers/upload-$rank" 2>/dev/null
    [ "$_KONDUKTOR_ATTEMPT" != 0 ] || return 0
    with_marker clear delete_old_outputs_once || return
    wait_for_others clear || log "another pod may still be removing an earlier attempt's files from $destination"
}

delete_old_outputs_once() {
    cleared=$(rclone_quick --quiet lsf --include=cleared "$markers") || return
    [ -n "$cleared" ] || { delete_old_outputs && rclone_quick --quiet touch "$markers/cleared"; }
}

# Runs the command after $1 while this pod has a marker of the kind $1.
with_marker() {
    marker=$markers/$1-$rank
    shift
    rclone_quick --quiet touch "$marker" || return
    "$@"
    set -- $?
    rclone_quick --quiet deletefile "$marker" || : >"$state/cannot-delete"
    return "$1"
}

# Waits until the current markers of the kind $1 are gone. Fails if their pods may still be working.
wait_for_others() {
    [ ! -e "$state/cannot-delete" ] && rclone_quick --quiet lsf --include="$1-*" "$markers" >"$state/others" || return
    give_up_at=$(($(date +%s) + _KONDUKTOR_BUCKET_SECONDS))
    while [ -s "$state/others" ]; do
        [ "$(date +%s)" -lt "$give_up_at" ] && sleep 1 && rclone_quick --quiet lsf "$markers" >"$state/markers" || return
        grep -Fxf "$state/others" "$state/markers" >"$state/others.left"
        mv "$state/others.left" "$state/others"
    done
}

copy_to_bucket() {
    transfer --copy-links --retries="${RCLONE_RETRIES:-10}" --retries-sleep=10s copy "$@"
}

upload() {
    find "$folder" -type l | while IFS= read -r link; do
        [ -e "$link" ] || { log "$link is left out, since it points to nothing" && rm "$link"; }
    done
    [ -n "$(ls -A "$folder")" ] || return 0
    if [ "$rank" = 0 ] && [ -z "$_KONDUKTOR_QUEUE" ]; then
        # Nothing else is uploading, because the other ranks wait for rank 0 to exit.
        copy_to_bucket --ignore-times "$folder" "$destination"
    else
        upload_concurrently
    fi || { log "the outputs could not be uploaded to $destination"; return 1; }
    log "uploaded the outputs to $destination"
}

# Two pods can both find a name free, and both write it. So a pod uploads, and waits for the pods that were
# uploading at the same time. Any of its files that the bucket then lacks, or has with other content, goes
# under rank-N.
upload_concurrently() {
    rclone lsf -R --files-only --copy-links "$folder" >"$state/unsent" || return
    # The job's result is rank 0's result.json, so no other rank may take that name.
    set --
    [ "$rank" = 0 ] || set -- --exclude=/result.json
    # Without --ignore-size, rclone deletes an object that another pod has just replaced with one of another
    # size.
    with_marker upload copy_to_bucket --ignore-existing --ignore-size "$@" "$folder" "$destination" || return
    ! wait_for_others upload || drop_uploaded "$destination"
    [ -s "$state/unsent" ] || return 0
    log "another rank writes $(head -n 1 "$state/unsent") too, so this rank's goes under $destination/rank-$rank"
    copy_to_bucket --ignore-existing --files-from-raw "$state/unsent" "$folder" "$destination/rank-$rank" || return
    # A rank may have written to that folder itself.
    drop_uploaded "$destination/rank-$rank"
    [ ! -s "$state/unsent" ] ||
        copy_to_bucket --files-from-raw "$state/unsent" "$folder" "$destination/rank-$rank/rank-$rank"
}

# Removes from the list `unsent` each file that the prefix $1 holds with the same content.
drop_uploaded() {
    # An encrypted object's checksum is not that of its content, so files that seem to differ are downloaded.
    for compare_flag in --download=false --download; do
        [ -s "$state/unsent" ] || return 0
        : >"$state/same"
        transfer check "$compare_flag" --copy-links --one-way --files-from-raw "$state/unsent" --match "$state/same" \
            "$folder" "$1" >/dev/null
        awk 'FILENAME == ARGV[1] { same[$0]; next } !($0 in same)' "$state/same" "$state/unsent" >"$state/unsent.left"
        mv "$state/unsent.left" "$state/unsent"
    done
}

"$@"
