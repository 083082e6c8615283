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
wait_seconds=$_KONDUKTOR_BUCKET_SECONDS
# shellcheck source=item_outputs.sh
[ -z "$_KONDUKTOR_ITEMS" ] || . "${0%/*}/item_outputs.sh"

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
    # After the loss of a node the destination has a suffix. The job's first destination is emptied too.
    for prefix in $(printf '%s\n' "${destination##*/}" "$_KONDUKTOR_JOB" | uniq); do
        rclone_quick --quiet delete --exclude='/.konduktor-trial-*' "${destination%/*}/$prefix" ||
            log "an earlier run's files may still be in ${destination%/*}/$prefix"
    done
}

# Runs a command while this pod has a marker.
with_marker() {
    marker=$markers/upload-$rank
    rclone_quick --quiet touch "$marker" || return
    "$@"
    set -- $?
    rclone_quick --quiet deletefile "$marker" || : >"$state/cannot-delete"
    return "$1"
}

list_markers() {
    rclone_quick --quiet lsf --files-only --include='upload-*' "$markers"
}

# Waits until the current markers are gone. Fails if their pods may still be working.
wait_for_others() {
    [ ! -e "$state/cannot-delete" ] && list_markers >"$state/others" || return
    give_up_at=$(($(date +%s) + wait_seconds))
    while [ -s "$state/others" ]; do
        [ "$(date +%s)" -lt "$give_up_at" ] && sleep 1 && list_markers >"$state/markers" || return
        grep -Fxf "$state/others" "$state/markers" >"$state/others.left"
        mv "$state/others.left" "$state/others"
    done
}

copy_to_bucket() {
    transfer --copy-links --retries="${RCLONE_RETRIES:-10}" --retries-sleep=10s copy "$@"
}

remove_broken_links() {
    find "$folder" -type l | while IFS= read -r link; do
        [ -e "$link" ] || { log "$link is left out, since it points to nothing" && rm "$link"; }
    done
}

# Uploads what an attempt that did not succeed has left, to a prefix of this pod's own. It does not wait for a
# bucket that is down, and a process that `run` left behind may still be writing.
upload_failed() {
    retry_outages='' destination=${destination%/*}/$_KONDUKTOR_JOB.failed/attempt-$_KONDUKTOR_ATTEMPT/rank-$rank
    remove_broken_links
    if ! transfer copy --copy-links --local-no-check-updated --ignore-times --retries=1 --retries-sleep=0 "$folder" "$destination"; then
        log "warning: the outputs of this attempt could not all be uploaded to $destination"
        return 1
    fi
    log "uploaded the outputs of this attempt to $destination"
}

upload() {
    remove_broken_links
    [ -n "$(ls -A "$folder")" ] || return 0
    if [ -n "$_KONDUKTOR_ITEMS" ]; then
        upload_item
    elif [ "$rank" = 0 ]; then
        # Nothing else is uploading, because the other ranks wait for rank 0 to exit.
        copy_to_bucket --ignore-times "$folder" "$destination"
    else
        upload_concurrently "$folder"
    fi || { log "the outputs could not be uploaded to $destination"; return 1; }
    log "uploaded the outputs to $destination"
}

# Two pods can both find a name free, and both write it. So a pod uploads, and waits for the pods that were
# uploading at the same time. Any of its files that the bucket then lacks, or has with other content, goes
# under rank-N. $1 is the folder, or a copy of it in the bucket.
upload_concurrently() {
    origin=$1
    rclone lsf -R --files-only --copy-links "$folder" >"$state/unsent" || return
    # The job's result is rank 0's result.json, so no other rank may take that name.
    set --
    [ "$rank" = 0 ] || set -- --exclude=/result.json
    # Without --ignore-size, rclone deletes an object that another pod has just replaced with one of another
    # size.
    with_marker copy_to_bucket --ignore-existing --ignore-size "$@" "$origin" "$destination" || return
    if { [ -n "$_KONDUKTOR_ITEMS" ] && ! may_collide; } || wait_for_others; then
        drop_uploaded "$destination"
    fi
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
