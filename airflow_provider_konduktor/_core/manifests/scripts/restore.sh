# shellcheck shell=sh disable=SC2154,SC2016,SC2013 # checkpoint.sh sets the names, awk has its own, and loops are over words.
# Fills the checkpoint folder from a save, and publishes the folder as plain objects once `run` has succeeded.

# Files are downloaded here first. In a shared folder, it also shows that a restore was cut short.
staging=$folder/.konduktor-restore

# Prints the entries of the index $1 that this rank restores. If several ranks saved the same name, this rank's
# own copy wins, and otherwise the lowest rank's.
wanted_entries() {
    grep -v '^#' "$1" | sort -s -t '|' -k 1,1n | awk -v rank="$rank" -v scope="$_KONDUKTOR_CHECKPOINT_RESTORE" \
        -f "$home/job/entries.awk" -e '
        scope != "own" || $1 == rank || $1 == 0 { path = entry_path(); if ($1 == rank || !(path in entry)) entry[path] = $0 }
        END { for (path in entry) print entry[path] }' | sort -t '|' -k 8
}

# Prints, each ended by a NUL, the paths of the entries on standard input that meet the awk condition $1.
paths_where() {
    awk -f "$home/job/entries.awk" -e "$1"' { print "./" entry_path() }' | tr '\n' '\0'
}

# Prints the entries of the file $1 that the file $2 does not have in the same version.
entries_missing_from() {
    awk -f "$home/job/entries.awk" -e 'FILENAME == ARGV[1] { has[entry_path(), version()]; next }
        !((entry_path(), version()) in has)' "$2" "$1"
}

# Prints the names in the file `names` that have not been downloaded.
not_downloaded() {
    (cd "$staging" && find . -type f) | awk 'FILENAME == "-" { has[$0]; next } !(("./" $0) in has)' - "$work/names"
}

download() {
    stored_names <"$work/missing" >"$work/names"
    [ -s "$work/names" ] || return 0
    transfer copy --no-check-dest --inplace --files-from-raw "$work/names" "$bucket_dir/data" "$staging" || return
    # rclone does not match a few unusual characters in a list of names.
    for data in $(not_downloaded | cut -d / -f 1 | sort -u); do
        transfer copy --ignore-existing "$bucket_dir/data/$data" "$staging/$data" || return
    done
    lost=$(not_downloaded | head -n 1)
    [ -z "$lost" ] || { log "$bucket_dir/data/$lost is missing. To start afresh, remove $bucket_dir"; return 1; }
    for data in $(cut -d / -f 1 "$work/names" | sort -u); do
        sed -n "s|^$data/|./|p" "$work/names" | (cd "$staging/$data" && move_files) || return
    done
}

# Moves the files whose paths are on standard input to the same paths in the folder, with one `mv` for each folder.
move_files() {
    set --
    while IFS= read -r path; do
        if [ $# -ge 500 ] || { [ $# -gt 0 ] && [ "${path%/*}" != "${1%/*}" ]; }; then
            mv "$@" "$folder/${1%/*}/" || return
            set --
        fi
        set -- "$@" "$path"
    done
    mv "$@" "$folder/${1%/*}/"
}

# Makes the folder match the index $1. Only a shared folder has anything in it before.
restore_folder() {
    wanted_entries "$1" >"$work/wanted"
    rm -rf "${staging:?}"/* && list_folder "$work/listed" && mkdir -p "$staging" && cd "$folder" || return
    entries_missing_from "$work/listed" "$work/wanted" | paths_where "\$8 != \"${staging##*/}\"" | xargs -0 -r rm -rf
    list_folder "$work/listed" && entries_missing_from "$work/wanted" "$work/listed" >"$work/missing" || return
    awk -f "$home/job/entries.awk" -e '{ path = entry_path(); print "./" ($2 == "dir" ? path : parent(path)) }' \
        "$work/missing" | uniq | tr '\n' '\0' | xargs -0 -r mkdir -p && download || return
    grep '^[0-9]*|link|' "$work/missing" | while IFS='|' read -r _ _ _ _ _ _ target path; do
        ln -s -- "$(echo "$target" | base64 -d)" "./$path" || return
    done
    # Folders come last, since one may be read-only.
    for kinds in '($2 == "file" || $2 == "log")' '$2 == "dir"'; do
        for mode in $(awk -F '|' "$kinds"' && !seen[$3]++ { print $3 }' "$work/missing"); do
            paths_where "$kinds && \$3 == $mode" <"$work/missing" | xargs -0 chmod "$mode" || return
        done
    done
    [ ! -e .konduktor-complete ] || touch .konduktor-complete
    rm -rf "$staging" && note_restored
}

# Records this rank's restored files as saved, so that they are not uploaded again, and the rest as other ranks'.
note_restored() {
    list_folder "$work/listed" || return
    : >"$work/saved"
    awk -v rank="$rank" -v saved="$work/saved" -f "$home/job/entries.awk" -e '
        FILENAME == ARGV[1] { owner[path = entry_path()] = $1; kind[path] = $2; data[path] = $7; next }
        !((path = entry_path()) in owner) { next }
        owner[path] != rank { print; next }
        { $2 = kind[path]; $7 = data[path]; print >saved }' "$work/wanted" "$work/listed" >"$work/peers"
}

# Has the store copy this rank's saved files to the plain folder. Rank 0 does so first, and its files keep their
# names. A link is uploaded as what it points to, as in the outputs.
publish_folder() {
    destination=$_KONDUKTOR_OUTPUTS.checkpoint${_KONDUKTOR_ITEMS:+/$_KONDUKTOR_RANK}
    cp "$work/saved" "$work/parts" || return
    if [ "$rank" = 0 ]; then
        rclone --quiet delete "$destination" || return
    else
        # Rank 0's last part says which folders it has deleted.
        rclone --quiet cat "$bucket_dir/index/parts/${round}_0" >>"$work/parts" || return
    fi
    merge_parts "$work/parts" -v has_succeeded=1 | awk -F '|' -v rank="$rank" '$1 == rank' >"$work/merged" || return
    stored_names <"$work/merged" >"$work/names"
    for data in $(cut -d / -f 1 "$work/names" | sort -u); do
        sed -n "s|^$data/||p" "$work/names" >"$work/listed"
        transfer copy --ignore-existing --files-from-raw "$work/listed" "$bucket_dir/data/$data" "$destination" || return
    done
    paths_where '$2 == "link"' <"$work/merged" | (cd "$folder" && xargs -0 -r sh -c 'find -L "$@" -type f' find) 2>/dev/null |
        cut -c 3- >"$work/listed"
    [ ! -s "$work/listed" ] || transfer copy --ignore-existing --copy-links --files-from-raw "$work/listed" "$folder" "$destination" || return
    [ ! -s "$work/names" ] || log "uploaded the checkpoint folder to $destination"
}
