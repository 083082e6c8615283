# shellcheck shell=sh disable=SC2154,SC2016 # checkpoint.sh sets the names, and awk expands its own.
# Writes and deletes the saves in the bucket. A store cannot rename a folder, so each object is written only
# after all that it refers to:
#
#   data/ROUND-RANK/...       the files that were new on that rank in that round
#   index/parts/ROUND_RANK    all that the rank had in that round, and the folder under data/ that holds each file
#   index/saves/ROUND         the ranks' parts as one index. It is what makes the round a save
#
# A ROUND is named RESUMES-NUMBER-NONCE, so names sort by time. entries.awk describes the lines.

# Prints the header $1 of the index $2, by default of the last save.
header() {
    sed -n "s/^#$1|//p" "${2:-$work/head}"
}

put() {
    rclone --quiet copyto --no-check-dest "$1" "$bucket_dir/index/$2"
}

# Uploads the snapshot, and then the part that lists it.
upload_part() {
    error=
    if [ -s "$work/copied" ] || [ -s "$work/linked" ]; then
        error=$(transfer copy --quiet --copy-links --no-check-dest --local-no-check-updated --retries=1 --retries-sleep=0 \
            "$work/snapshot" "$bucket_dir/data/$round-$rank") || error=${error:-rclone failed}
    fi
    rm -rf "$work/snapshot"
    are_linked_files_unchanged || return
    cause="the upload failed: $(echo "$error" | tail -n 1 | cut -d ' ' -f 2-)"
    [ -z "$error" ] || return
    echo "#rank $rank|" >>"$work/part"
    [ ! -e "$work/stopped" ] || stat -c '%Z %z' "$work/stopped" | awk -v rank="$rank" '
        { print "#stop " rank "|" $1 substr($3, 9) }' >>"$work/part"
    cause="the bucket could not be written"
    put "$work/part" "parts/${round}_$rank" && mv "$work/part" "$work/saved"
}

# Prints the entries of the parts in the file $1, as one save. Further arguments are for merge.awk.
merge_parts() {
    parts=$1
    shift
    : >"$work/deleted"
    run_awk merge -v ranks="$size" -v period="$period" -v deleted_file="$work/deleted" -v head_file="$work/head" "$@" \
        input=head "$work/head" input=refused "$work/refused" input=part "$parts"
}

# Makes a save of the parts that the ranks have uploaded for the round. Returns 2 if they do not make one.
commit_round() {
    cause="the bucket could not be read"
    rm -rf "$work/round" && mkdir "$work/round" && : >"$work/round/none" || return
    rclone --quiet copy --include="/${round}_*" "$bucket_dir/index/parts" "$work/round" || return 1
    cat "$work/round"/* >"$work/parts"
    if ! merge_parts "$work/parts" >"$work/merged"; then
        read -r cause <"$work/merged"
        cp "$work/parts" "$work/refused"
        return 2
    fi
    run_awk index -v round="$round" -v recipe="$_KONDUKTOR_RECIPE" -v ranks="$size" \
        input=head "$work/head" input=merged "$work/merged" >"$work/index" || { read -r cause <"$work/index"; return 2; }
    publish_index
}

# Uploads the file `index` as the round's save, which becomes the last save, `head`.
publish_index() {
    cause="the bucket could not be written"
    put "$work/index" "saves/$round" || return 1
    : >"$work/refused"
    cp "$work/index" "$work/saves/$round" && mv "$work/index" "$work/head"
}

# Downloads the index of the save $1 to saves/, unless it is there.
fetch_save() {
    [ -e "$work/saves/$1" ] || rclone --quiet copyto "$bucket_dir/index/saves/$1" "$work/saves/$1"
    [ -s "$work/saves/$1" ]
}

# Prints the name under data/ of each file of the entries on standard input.
stored_names() {
    awk -f "$home/job/entries.awk" -e '$2 == "file" || $2 == "log" { print $7 "/" entry_path() }'
}

# Deletes all that is older than the last save, except what the kept saves and the ranks' parts refer to. The
# caller has listed the index since that save, and found no later claim.
prune() {
    kept=$(header kept && header origin)
    for save in $kept; do
        fetch_save "$save" && cat "$work/saves/$save" || return
    done >"$work/kept"
    cat "$work/kept" "$work/parts" | stored_names >"$work/needed" || return
    rclone lsf -R --files-only --fast-list "$bucket_dir" >"$work/stored" || return
    # rclone lists some characters outside ASCII in another form, so such a name goes only with its whole folder.
    awk -F / -v round="$round" -v kept=" $(echo "$kept" | tr '\n' ' ')" -v claim="$claim" '
        FILENAME == ARGV[1] { needed["data/" $0]; is_used[$1]; next }
        $1 == "data" && $2 < round "." && !($0 in needed) && !($2 in is_used && /[^ -~]/) ||
        $2 == "saves" && $3 < round && !index(kept, " " $3 " ") ||
        $2 == "parts" && $3 < round || $2 == "runs" && $3 < claim || $1 == "rounds"
        ' "$work/needed" "$work/stored" >"$work/old" || return
    sed -n 's|^index/saves/||p' "$work/old" | (cd "$work/saves" && xargs -r rm -f)
    [ ! -s "$work/old" ] || rclone delete --quiet --files-from-raw "$work/old" "$bucket_dir"
}

# Prints a few words on what the index $1 holds, such as "step-500 (3 files, 1.5 GB in all)".
describe_save() {
    awk -f "$home/job/entries.awk" -e '
        BEGIN { last_step = -1 }
        $2 == "file" || $2 == "log" { files++; bytes += $4 }
        is_state($2, path = entry_path()) {
            step = step_of(path)
            if (step < last_step || (step == last_step && $5 + 0 < newest_at)) next
            last_step = step; newest_at = $5 + 0; name = step < 0 ? path : step_path
        }
        END {
            if (name == "") exit
            split("B kB MB GB TB", units, " ")
            for (unit = 1; bytes >= 1000 && unit < 5; unit++) bytes /= 1000
            printf "%s (%d file%s, %.3g %s in all)\n", name, files, files == 1 ? "" : "s", bytes, units[unit]
        }' "$1"
}
