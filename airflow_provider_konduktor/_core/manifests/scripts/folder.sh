# shellcheck shell=sh disable=SC2154 # checkpoint.sh sets the names.
# Tells whether the checkpoint folder is at rest, which is the only sign there is that it is whole.

# Prints each entry's kind, size, times and path. Any write, rename or removal changes that.
listing() {
    (cd "$folder" && find . \( -type f -o -type l -o -type d \) -exec stat -c '%Z|%F|%s|%y|%z|%n' {} +) 2>&1 | sort
}

# Prints a process and a path for each of the folder's files that is open for writing.
writers() {
    # shellcheck disable=SC2012 # Only ls shows a descriptor's mode and its path together.
    ls -l /proc/self/fd/ /proc/[0-9]*/fd/ 2>/dev/null | awk -v mark=" -> $folder/" '
        /^\/proc\// { split($0, part, "/"); process = part[3] }
        /^l.w/ && index($0, mark) && !/ \(deleted\)$/ { print process, substr($0, index($0, mark) + 4) }'
}

# Succeeds if the folder is as the listing in the file $1 has it, and nothing is writing. Else it sets `cause`.
is_as_listed() {
    cause=$(writers | sed -n '1s/^[0-9]* \(.*\)/\1 is open for writing/p')
    [ -z "$cause" ] || return
    listing >"$1.now"
    cmp -s "$1" "$1.now" && return
    cause=$(sort "$1" "$1.now" | uniq -u | sort -t '|' -k 2,2 | tail -n 1 | cut -d '|' -f 6-)
    cause="$folder${cause#.} was changing"
    return 1
}

# Lists the folder into the file $1, and succeeds if it then stays as it is for a while.
stays_at_rest() {
    listing >"$1" && sleep "$rest_seconds" && is_as_listed "$1"
}

# The same without waiting, for a folder whose last change is old enough.
has_been_at_rest() {
    listing >"$1" && is_as_listed "$1" &&
        awk -F '|' -v now="$(date +%s)" -v rest="$rest_seconds" '$1 + 1 + rest > now { exit 1 }' "$1"
}

# Marks the folder as cut if a process that was writing in it at the last look has ended since.
look_for_a_cut() {
    writers >"$work/writers.now"
    while read -r process path; do
        [ -e "/proc/$process/exe" ] || echo "$path" >"$work/cut"
    done <"$work/writers"
    mv "$work/writers.now" "$work/writers"
}
