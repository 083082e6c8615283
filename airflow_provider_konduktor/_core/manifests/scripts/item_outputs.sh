# shellcheck shell=sh disable=SC2154 # outputs.sh sets the names.
# Makes a work queue's item publish its outputs once, although a pod on a cut-off node may still be running it.
#
#   files/ITEM/RUN/...    what one pod uploaded. RUN is the JobSet's number and the pod's UID
#   ITEM/whole-RUN        written once that upload is complete. It stays, to show that the item has finished
#   ITEM/claim-JOBSET     written by a later JobSet's pod, before it looks for such a marker
#
# Only the store copies files from there to the destination. A pod writes its marker and then looks for a claim,
# so either it sees that it was replaced, or the later pod sees the marker and publishes the same files.

markers=$destination.uploading/items
jobset=$(printf %06d "$_KONDUKTOR_REPLACEMENTS")
# A pod on a lost node never removes its marker.
wait_seconds=120

# Downloads the outputs of an earlier pod that finished this item, and then writes the file `finished_run`.
find_finished_run() {
    [ "$_KONDUKTOR_REPLACEMENTS" = 0 ] || rclone_quick --quiet touch "$markers/$rank/claim-$jobset" || return
    found=$(rclone_quick --quiet lsf --include='whole-*' "$markers/$rank") || return
    [ -n "$found" ] || return 0
    run=$(echo "$found" | sort | tail -n 1)
    run=${run#whole-}
    # If that pod has published its files, it has also removed this copy of them.
    copy_to_bucket "$markers/files/$rank/$run" "$folder" || return
    [ "$rank" != 0 ] || copy_to_bucket --ignore-existing --include=/result.json "$destination" "$folder" || return
    log "an earlier pod finished this item, so its outputs are kept, and the item does not run again"
    echo "$run" >"$state/finished_run"
}

upload_item() {
    if ! { read -r run <"$state/finished_run"; } 2>/dev/null; then
        run=$jobset-$_KONDUKTOR_POD
        copy_to_bucket --ignore-times "$folder" "$markers/files/$rank/$run" || return
        rclone_quick --quiet touch "$markers/$rank/whole-$run" || return
    fi
    claims=$(rclone_quick --quiet lsf --include='claim-*' "$markers/$rank") || return
    if [ "$(printf '%s\n' "claim-$jobset" "$claims" | sort | tail -n 1)" != "claim-$jobset" ]; then
        log "a later attempt of this item is running, so this one's outputs do not count"
        return 1
    fi
    upload_concurrently "$markers/files/$rank/$run" || return
    rclone_quick --quiet delete "$markers/files/$rank" || log "a copy of the outputs remains in $markers/files/$rank"
}

# Succeeds unless it is certain that no other item is publishing a file of the same name as one of this item's.
may_collide() {
    rclone_quick --quiet lsf -R --files-only --exclude="/$rank/**" "$markers/files" >"$state/publishing" || return 0
    cut -d / -f 3- "$state/publishing" | awk 'FILENAME == ARGV[1] { own[$0]; next } $0 in own { found = 1 }
        END { exit !found }' "$state/unsent" -
}
