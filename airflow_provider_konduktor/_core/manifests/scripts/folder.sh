# shellcheck shell=sh disable=SC2154,SC2016 # checkpoint.sh sets the names, and awk expands its own.
# Reads the checkpoint folder, and takes a snapshot of it from which to upload while the trainer goes on.

# A larger file is uploaded from the folder itself, since a copy would take time and as much disk again.
max_copied_bytes=8388608

# Prints the process id and the inode of each file in the folder that is open for writing.
list_writers() {
    # shellcheck disable=SC2012 # Only ls shows a descriptor's mode and its path together.
    ls -l /proc/self/fd/ /proc/[0-9]*/fd/ 2>/dev/null | awk -v mark=" -> $folder/" '
        /^\/proc\// { folder = substr($0, 1, length($0) - 1) }
        /^l.w/ && index($0, mark) { sub(/ -> .*/, ""); print folder $NF }' |
        xargs -r stat -L -c "${1:-%n|%i}" 2>/dev/null
    return 0
}

# Records the files that the processes $@ have open, just before they are killed. Such a file is cut short.
note_interrupted() {
    list_writers '%n|%i|%z' | grep -E "^/proc/($(echo "$@" | tr ' ' '|'))/" | cut -d '|' -f 2- >>"$work/interrupted"
    return 0
}

# Writes the folder's listing to the file $1. The writers are read last, so a file that has none, and that is the
# same in a later listing, was whole.
list_folder() {
    read_uptime
    (cd "$folder" && find . -mindepth 1 -name '*[[:cntrl:]]*' -prune \
        -exec sh -c 'echo "a name has a control character, such as a line break" >&2' \; \
        -o \( -type f -o -type l -o -type d \) -exec stat -c '%F|%a|%s|%Z|%z|%i|%n' {} +) >"$1.stat" 2>"$1.errors"
    list_writers >"$1.writers"
    run_awk listing -v rank="$rank" -v now="$now" -v opened_file="$work/opened" \
        input=logs "$work/logs" input=opened "$work/opened" input=interrupted "$work/interrupted" \
        input=writers "$1.writers" input=stat "$1.stat" | sort -t '|' -k 8 >"$1" || return
    # Files come and go while the folder is read.
    problem=$(grep -v 'No such file' "$1.errors" | head -n 1)
    [ "$problem" = "$last_problem" ] || [ -z "$problem" ] || log "warning: part of $folder cannot be saved: $problem"
    last_problem=$problem
}

# Prints the lines of the listing $1 that the listing $2 does not have, other than those of logs.
changed_entries() {
    awk -F '|' 'FILENAME == ARGV[1] { same[$0]; next } $2 != "log" && !($0 in same)' "$2" "$1"
}

# Succeeds if the listing `now` has no change since the listing `listed`, except to logs.
is_unchanged() {
    { changed_entries "$work/now" "$work/listed"; changed_entries "$work/listed" "$work/now"; } >"$work/changed"
    [ -s "$work/changed" ] || return 0
    cause="$(head -n 1 "$work/changed" | cut -d '|' -f 8-) was changing"
    find_appended_logs
    return 1
}

# Counts a file as a log once it has grown and kept what it held before.
find_appended_logs() {
    awk -f "$home/job/entries.awk" -e '$2 == "file" && may_be_log(path = entry_path(), $4) && seen[$6, path]++ &&
        $4 < size[path] { print size[path], path } { size[path] = $4 }' "$work/changed" | while IFS='|' read -r bytes path; do
        record=$work/grown/$(echo "$path" | md5sum | cut -c 1-32)
        if [ -e "$record" ] && read -r old_bytes sum <"$record" && [ "$(head -c "$old_bytes" "$folder/$path" | md5sum)" = "$sum" ]; then
            echo "$path" >>"$work/logs"
        fi
        echo "$bytes $(head -c "$bytes" "$folder/$path" | md5sum)" >"$record"
    done 2>/dev/null
}

# Writes to the file $3 what this rank would save of the listing $2. $1 is part.awk's mode.
make_part() {
    run_awk part -v mode="$1" -v new_data="$round-$rank" input=saved "$work/saved" input=peers "$work/peers" \
        input=listing "$2" >"$3" || { read -r cause <"$3"; return 1; }
}

# Prints the path of each new file of the part that meets the awk condition $1.
new_files() {
    awk -v data="$round-$rank" -v limit="$max_copied_bytes" -f "$home/job/entries.awk" \
        -e '$7 == data && $2 != "link" && ('"$1"') { print "./" entry_path() }' "$work/part"
}

# Fills the folder `snapshot` with the new files of the part: a copy of each, or a link to a large one.
copy_new_files() {
    is_copied='$4 <= limit'
    [ ! -e "$work/copy_large_files" ] || is_copied=1
    rm -rf "$work/snapshot" && mkdir "$work/snapshot" && new_files "$is_copied" >"$work/copied" || return
    if [ -s "$work/copied" ]; then
        cause=$({ tar -C "$folder" -cf - -T "$work/copied" | tar -C "$work/snapshot" -xof -; } 2>&1) || return
    fi
    new_files "!($is_copied)" | tee "$work/linked" | while IFS= read -r path; do
        mkdir -p "$work/snapshot/${path%/*}" && ln -s "$folder/$path" "$work/snapshot/$path" || return
    done
}

# Completes the part with the targets of its new links, and with the checksum of this rank's marker.
read_links_and_marker() {
    grep "^[0-9]*|link|.*|$round-$rank|" "$work/part" | while IFS='|' read -r _ _ mode bytes time inode _ path; do
        printf '%s\n' "$rank|link|$mode|$bytes|$time|$inode|$(readlink -n "$folder/$path" | base64 -w 0)|$path"
    done >"$work/links"
    sed -i "/^[0-9]*|link|.*|$round-$rank|/d" "$work/part" && cat "$work/links" >>"$work/part" || return
    ! grep -q '|\.konduktor-complete$' "$work/part" || echo "#marker $rank|$(cksum <"$folder/.konduktor-complete")" >>"$work/part"
}

# Succeeds if the files that the snapshot took are still as they were listed. Unless the mode $1 is `quiet`, two
# kinds of change are allowed, or a trainer that is never quiet would never be saved. One file may have been replaced
# by a rename, since the copy is then one whole version of it. And a small file, such as a status, may be rewritten.
# With a marker, neither is allowed for training state, since the new version belongs to a later step.
is_snapshot_whole() {
    list_folder "$work/now" || return
    cause=$(awk -v data="$round-$rank" -v mode="$1" -f "$home/job/entries.awk" -e '
        input == "now" { current[path = entry_path()] = version(); inode[path] = $6; next }
        (path = entry_path()) == MARKER { is_marked = 1 }
        $7 != data || $2 != "file" { next }
        current[path] != version() && (path == MARKER || is_state($2, path)) { changed_state = path }
        mode != "quiet" && $4 < 4096 && inode[path] { next }
        current[path] != version() { count++; changed = path; is_renamed = inode[path] && inode[path] != $6 }
        END {
            if (is_marked && changed_state != "") refuse(changed_state " was changing")
            if (count > (is_renamed && mode != "quiet")) refuse(changed " was changing")
        }
        ' input=now "$work/now" input=part "$work/part")
}

# Takes a snapshot of the folder. In part.awk's mode `quiet`, the folder must also be as it was at `look`.
take_snapshot() {
    list_folder "$work/now" || return
    # This is called in every mode, since it also finds the logs.
    is_unchanged || [ "$1" != quiet ] || return
    cp "$work/now" "$work/listed" && make_part "$1" "$work/listed" "$work/part" || return
    copy_new_files && read_links_and_marker && is_snapshot_whole "$1"
}

# Lists the folder, and succeeds if no checkpoint is being written.
look() {
    list_folder "$work/listed" && make_part quiet "$work/listed" "$work/part"
}

# Succeeds if no linked file has changed since the snapshot. After such a change, large files are copied too.
are_linked_files_unchanged() {
    [ -s "$work/linked" ] || return 0
    list_folder "$work/now" || return
    changed=$(changed_entries "$work/listed" "$work/now" | cut -d '|' -f 8- | sed 's|^|./|' | grep -Fxf "$work/linked")
    [ -n "$changed" ] || return 0
    : >"$work/copy_large_files"
    cause="$(echo "${changed#./}" | head -n 1) changed during its upload"
    return 1
}
