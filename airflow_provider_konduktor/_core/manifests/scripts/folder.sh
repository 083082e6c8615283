# shellcheck shell=sh disable=SC2154 # checkpoint.sh sets the names.
# A trainer does not announce that a checkpoint is complete. These functions infer it from the folder being
# quiet: no file is open for writing, and nothing has changed for a while.

# Prints each entry's type, size, times and path. Any write, rename or removal changes the output.
list_folder() {
    (cd "$folder" && find . \( -type f -o -type l -o -type d \) -exec stat -c '%Z|%F|%s|%y|%z|%n' {} +) 2>&1 | sort
}

# Prints a process id and a path for each file in the folder that is open for writing.
list_writers() {
    # shellcheck disable=SC2012 # Only ls shows a descriptor's mode and its path together.
    ls -l /proc/self/fd/ /proc/[0-9]*/fd/ 2>/dev/null | awk -v mark=" -> $folder/" '
        /^\/proc\// { split($0, part, "/"); process = part[3] }
        /^l.w/ && index($0, mark) && !/ \(deleted\)$/ { print process, substr($0, index($0, mark) + 4) }'
}

# Succeeds if the folder matches the listing in the file $1 and has no writers. Otherwise it sets `cause`.
is_unchanged() {
    cause=$(list_writers | sed -n '1s/^[0-9]* \(.*\)/\1 is open for writing/p')
    [ -z "$cause" ] || return
    list_folder >"$1.now"
    cmp -s "$1" "$1.now" && return
    cause=$(sort "$1" "$1.now" | uniq -u | sort -t '|' -k 2,2 | tail -n 1 | cut -d '|' -f 6-)
    cause="$folder${cause#.} was changing"
    return 1
}

# Lists the folder into the file $1, and succeeds if it is still the same after the quiet period.
stays_quiet() {
    list_folder >"$1" && sleep "$quiet_seconds" && is_unchanged "$1"
}

# Lists the folder into the file $1, and succeeds if its last change is at least the quiet period ago.
has_been_quiet() {
    list_folder >"$1" && is_unchanged "$1" &&
        awk -F '|' -v now="$(date +%s)" -v quiet="$quiet_seconds" '$1 + 1 + quiet > now { exit 1 }' "$1"
}

# Writes a path to the file `half_written` if the process that was writing it at the previous call has since exited.
detect_interrupted_write() {
    list_writers >"$work/writers.now"
    while read -r process path; do
        [ -e "/proc/$process/exe" ] || echo "$path" >"$work/half_written"
    done <"$work/writers"
    mv "$work/writers.now" "$work/writers"
}
