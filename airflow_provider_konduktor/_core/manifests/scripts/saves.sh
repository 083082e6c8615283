# shellcheck shell=sh disable=SC2154 # checkpoint.sh sets the names.
# The checkpoints in the bucket. docs/architecture.md gives the layout, and the reasons for it.
#
#   data/ROUND-RANK/...                                  the files that one rank saved
#   rounds/ROUND/RANK_RANKS_DATA_FILES_CODE_ENVS_TIME    empty, and written only once DATA is whole
#
# A ROUND is RESUMES-SECONDS-NONCE, so later ones sort later. It counts once every rank has marked it.

# Sets `full`, the last round that every rank has marked, and `best`, the last such round that has a file.
read_rounds() {
    rclone lsf -R --files-only --fast-list "$place/rounds" >"$work/rounds.new" || return
    # prune would take what a failed listing lacks for unwanted.
    mv "$work/rounds.new" "$work/rounds" || return
    read -r full best <<END
$(sort "$work/rounds" | awk -F '[/_]' '
    !seen[$1, $2]++ { files[$1] += $5; if (++ranks[$1] == $3) { full = $1; if (files[$1]) best = $1 } }
    END { print full, best }')
END
}

# Prints the fields of each mark of the best round, by rank.
best_marks() {
    grep "^$best/" "$work/rounds" | cut -d / -f 2 | tr _ ' ' | sort -n
}

# Prints the files and links of the listing $1 that are this rank's: all but the unchanged ones of other ranks.
own_entries() {
    awk -F '|' 'FILENAME != ARGV[2] { theirs[$0]; next } $2 != "directory" && !($0 in theirs)' "$work/borrowed" "$1"
}

# Saves the folder, as the file $2 lists it, as this rank's share of the round $1. If not, it sets `cause`.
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
    rclone touch "$place/rounds/$1/${rank}_${size}_${data}_$(wc -l <"$work/own")_${_KONDUKTOR_RECIPE}_$(date +%s)"
}

# The bucket itself copies a file that is as it was in the last save, or in the last one that did not count.
upload() {
    awk -F '|' '{ kind = $2; sub(/^([^|]*\|){5}\.\//, ""); print $0 (kind ~ /link/ ? ".rclonelink" : "") }' \
        "$work/own" >"$work/names"
    read -r spoilt <"$work/spoilt"
    echo "$1" >"$work/spoilt"
    problem=$(transfer copy --quiet --links --retries=1 --retries-sleep=0 --files-from-raw "$work/names" \
        --copy-dest "$place/data/$data" --copy-dest "$place/data/$spoilt" "$folder" "$place/data/$1")
    code=$?
    [ "$spoilt" = none ] || rclone purge "$place/data/$spoilt" 2>/dev/null
    is_as_listed "$2" || return
    cause="the upload failed: $(echo "$problem" | tail -n 1 | cut -d ' ' -f 2-)"
    [ "$code" = 0 ] || return
    # In this order, a stop at any point leaves nothing that would be wrongly kept or removed.
    echo none >"$work/spoilt" && : >"$work/saved"
    data=$1
    echo "$data" >"$work/saved.data" && cp "$work/own" "$work/saved"
}

# Removes what is older than the last full round, except the best round and the data that it names.
prune() {
    cut -d / -f 1 "$work/rounds" | awk -v full="$full" -v best="$best" '
        $0 < full && $0 != best && !seen[$0]++ { print "/rounds/" $0 "/**" }' >"$work/old"
    best_marks | cut -d ' ' -f 3 >"$work/needed"
    [ -z "$best" ] || [ -s "$work/needed" ] || return
    rclone lsf --dirs-only "$place/data" | tr -d / | awk -v full="$full" '
        FILENAME != "-" { needed[$0]; next }
        $0 < full && !($0 in needed) { print "/data/" $0 "/**" }' "$work/needed" - >>"$work/old"
    [ ! -s "$work/old" ] || rclone delete --quiet --include-from "$work/old" "$place"
}

# Fetches the data of each mark on the input. A file that is there already stays.
download() {
    while read -r _ _ name files _; do
        [ "$files" != 0 ] || continue
        if [ "$(grep -c "^$name/" "$work/stored")" != "$files" ]; then
            say "files are missing from $place/data/$name. To start afresh, remove $place"
            return 1
        fi
        transfer copy --links --ignore-existing "$place/data/$name" "$folder" || return
    done
}

# Every rank gets every rank's files. Where two have one name, it gets its own, or else the lowest rank's.
restore_best() {
    rclone lsf -R --files-only --fast-list "$place/data" | sort -u >"$work/stored" || return
    best_marks | awk -v rank="$rank" -v size="$size" '$1 % size == rank' >"$work/marks"
    download <"$work/marks" || return
    listing >"$work/listed" && own_entries "$work/listed" >"$work/own"
    best_marks | awk -v rank="$rank" -v size="$size" '$1 % size != rank' | download || return
    listing | awk 'FILENAME != "-" { own[$0]; next } !($0 in own)' "$work/own" - >"$work/borrowed"
    # What has just come from the bucket need not go back to it.
    if [ "$(wc -l <"$work/marks")" = 1 ]; then
        cut -d ' ' -f 3 "$work/marks" >"$work/saved.data" && cp "$work/own" "$work/saved"
    fi
}
