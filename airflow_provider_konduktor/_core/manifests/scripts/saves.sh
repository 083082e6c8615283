# shellcheck shell=sh disable=SC2154 # checkpoint.sh sets the names.
# Reads and writes the checkpoints in the bucket. A store cannot rename a folder, so a marker commits each upload.
#
#   data/ROUND-RANK/...                                  the files that one rank saved
#   rounds/ROUND/RANK_RANKS_DATA_FILES_CODE_ENVS_TIME    an empty marker, written once DATA is fully uploaded
#
# A ROUND is named RESUMES-SECONDS-NONCE, so names sort by time. It is complete once every rank has a marker.

# Sets `last_complete` to the latest complete round, and `restorable` to the latest such round that has files.
# runs.sh says which rounds count.
read_rounds() {
    rclone lsf -R --files-only --fast-list "$bucket_dir/rounds" >"$work/rounds.new" || return
    # Keep only a listing that succeeded, because prune deletes data that the listing does not name.
    mv "$work/rounds.new" "$work/rounds" || return
    read -r last_complete restorable <<END
$(valid_markers | sort | awk -F '[/_]' '
    !seen[$1, $2]++ { files[$1] += $5; if (++ranks[$1] == $3) { last_complete = $1; if (files[$1]) restorable = $1 } }
    END { print last_complete, restorable }')
END
}

# Prints the fields of each marker of the restorable round, sorted by rank.
restorable_markers() {
    grep "^$restorable/" "$work/rounds" | cut -d / -f 2 | tr _ ' ' | sort -n
}

# Prints the files and links of the listing $1 that this rank must save. It leaves out those that were
# restored from other ranks (the file `peer_files`) and have not changed.
own_entries() {
    awk -F '|' 'FILENAME != ARGV[2] { theirs[$0]; next } $2 != "directory" && !($0 in theirs)' "$work/peer_files" "$1"
}

# Saves this rank's files from the listing $2, and writes its marker for the round $1.
save() {
    own_entries "$2" >"$work/own"
    read -r data <"$work/saved.data"
    if grep -qv '^[0-9]*|' "$2"; then
        cause="$folder has a name with a line break, or something that cannot be read"
        return 1
    elif [ ! -s "$work/own" ]; then
        data=none
    elif ! cmp -s "$work/own" "$work/saved"; then
        upload "$1-$rank" "$2" || return
    fi
    cause="the bucket could not be written"
    rclone touch "$bucket_dir/rounds/$1/${rank}_${size}_${data}_$(wc -l <"$work/own")_${_KONDUKTOR_RECIPE}_$(date +%s)"
}

# Uploads this rank's files to data/$1, and fails if the folder then differs from the listing $2. A file that
# is unchanged since the last save, or the last failed upload (the file `failed_upload`), is copied within the
# bucket.
upload() {
    awk -F '|' '{ kind = $2; sub(/^([^|]*\|){5}\.\//, ""); print $0 (kind ~ /link/ ? ".rclonelink" : "") }' \
        "$work/own" >"$work/names"
    read -r failed_upload <"$work/failed_upload"
    echo "$1" >"$work/failed_upload"
    error=$(transfer copy --quiet --links --retries=1 --retries-sleep=0 --files-from-raw "$work/names" \
        --copy-dest "$bucket_dir/data/$data" --copy-dest "$bucket_dir/data/$failed_upload" "$folder" "$bucket_dir/data/$1")
    code=$?
    [ "$failed_upload" = none ] || rclone purge "$bucket_dir/data/$failed_upload" 2>/dev/null
    is_unchanged "$2" || return
    cause="the upload failed: $(echo "$error" | tail -n 1 | cut -d ' ' -f 2-)"
    [ "$code" = 0 ] || return
    # In this order, being killed at any point cannot make a later save reuse or delete the wrong data.
    echo none >"$work/failed_upload" && : >"$work/saved"
    data=$1
    echo "$data" >"$work/saved.data" && cp "$work/own" "$work/saved"
}

# Deletes all that is older than the last complete round, except the restorable round and its data.
prune() {
    cut -d / -f 1 "$work/rounds" | awk -v last_complete="$last_complete" -v restorable="$restorable" '
        $0 < last_complete && $0 != restorable && !seen[$0]++ { print "/rounds/" $0 "/**" }' >"$work/old"
    restorable_markers | cut -d ' ' -f 3 >"$work/needed"
    [ -z "$restorable" ] || [ -s "$work/needed" ] || return
    rclone lsf --dirs-only "$bucket_dir/data" | tr -d / | awk -v last_complete="$last_complete" '
        FILENAME != "-" { needed[$0]; next }
        $0 < last_complete && !($0 in needed) { print "/data/" $0 "/**" }' "$work/needed" - >>"$work/old"
    earlier_runs >>"$work/old"
    [ ! -s "$work/old" ] || rclone delete --quiet --include-from "$work/old" "$bucket_dir"
}

# Downloads the data of each marker on standard input. It does not overwrite existing files.
download() {
    while read -r _ _ name files _; do
        [ "$files" != 0 ] || continue
        if [ "$(grep -c "^$name/" "$work/stored")" != "$files" ]; then
            log "files are missing from $bucket_dir/data/$name. To start afresh, remove $bucket_dir"
            return 1
        fi
        transfer copy --links --ignore-existing "$bucket_dir/data/$name" "$folder" || return
    done
}

# Downloads every rank's files. If several ranks saved the same name, this rank's own copy wins, and otherwise
# the lowest rank's.
restore_round() {
    rclone lsf -R --files-only --fast-list "$bucket_dir/data" | sort -u >"$work/stored" || return
    restorable_markers | awk -v rank="$rank" -v size="$size" '$1 % size == rank' >"$work/marks"
    download <"$work/marks" || return
    list_folder >"$work/listed" && own_entries "$work/listed" >"$work/own"
    restorable_markers | awk -v rank="$rank" -v size="$size" '$1 % size != rank' | download || return
    list_folder | awk 'FILENAME != "-" { own[$0]; next } !($0 in own)' "$work/own" - >"$work/peer_files"
    # Record the restored files as saved, so that they are not uploaded again.
    if [ "$(wc -l <"$work/marks")" = 1 ]; then
        cut -d ' ' -f 3 "$work/marks" >"$work/saved.data" && cp "$work/own" "$work/saved"
    fi
}
