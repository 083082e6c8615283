# Prints a rank's part of a save, from its listing. An entry that is not stored yet gets `new_data` as its DATA.
# `mode` is one of:
#   quiet    Refuse while a file of a checkpoint is open.
#   closed   Take the closed files. An open file keeps the version that was saved before.
#   all      Take everything, whatever the marker says, as after a success.

input == "saved" { path = entry_path(); saved[path] = $0; saved_version[path] = version() }
input == "peers" { peer_version[entry_path()] = version() }

# Files that were restored from other ranks are theirs to save, until this rank changes them.
input == "listing" && peer_version[path = entry_path()] != version() {
    entry[++count] = $0
    if (path == MARKER && mode != "all") marked_at = $5
}

END {
    if (marked_at) leave_out_unmarked()
    for (i = 1; i <= count; i++) if (i in entry) add(entry[i])
    # On a disk the open file would be cut short, and fail to load. Its old version would load with the others.
    if (rewriting && replaced) refuse(rewriting " was being rewritten, and " replaced " had been already")
    for (i = 1; i <= added; i++) {
        $0 = part[i]
        # A step that lacks one file might load with no error, so the rest of it is left out too.
        if ((path = entry_path()) in saved || !(step_of(path) >= 0 && step_path in is_unfinished)) print
    }
}

function add(line) {
    $0 = line
    path = entry_path()
    if ($2 == "open") {
        if (mode == "quiet") refuse(path " is open for writing")
        if (path in saved) { rewriting = path; part[++added] = saved[path] }
        else if (step_of(path) >= 0) is_unfinished[step_path]
    } else if (saved_version[path] == version()) {
        part[++added] = saved[path]
    } else {
        if (path in saved && is_state($2, path)) replaced = path
        $7 = $2 == "dir" ? "" : new_data
        part[++added] = $0
    }
}

# Leaves out the files that were added after the marker, and refuses if one that it marked has been replaced.
function leave_out_unmarked(    i, marked_steps, step, largest, has_saved_state) {
    for (i = 1; i <= count; i++) {
        $0 = entry[i]
        if (!is_state($2, path = entry_path())) continue
        if (path in saved) has_saved_state = 1
        if ($5 + 0 <= marked_at + 0 && $4 + 0 > largest) largest = $4 + 0
    }
    for (i = 1; i <= count; i++) {
        $0 = entry[i]
        if ($2 == "dir" || $2 == "log") continue
        step = step_of(path = entry_path())
        if ($5 + 0 <= marked_at + 0) marked_steps[step]
        else if (!is_state($2 == "open" ? "file" : $2, path) && step < 0) continue
        else if (path in saved || !is_added(step, has_saved_state, largest))
            refuse(path " has changed since " MARKER " was written")
        else delete entry[i]
    }
    for (i = 1; i <= count; i++) {
        $0 = i in entry ? entry[i] : ""
        if ((step = step_of(entry_path())) >= 0 && !(step in marked_steps)) delete entry[i]
    }
}

# Returns whether a file that no save has is new, and not a marked file that was rewritten before the first save.
function is_added(step, has_saved_state, largest) {
    return step >= 0 || has_saved_state || path ~ /\.tmp$/ || $4 * 100 < largest
}
