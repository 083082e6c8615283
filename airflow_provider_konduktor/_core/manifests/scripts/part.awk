# Prints a rank's part of a save, from its listing. An entry that is not stored yet gets `new_data` as its DATA.
# `mode` is one of:
#   quiet    Refuse while a file of a checkpoint is open.
#   closed   Take the closed files. An open file keeps the version that was saved before.
#   all      Take everything, whatever the marker says, as after a success.

input == "saved" { path = entry_path(); saved[path] = $0; saved_version[path] = version(); data[path] = $7 }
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
    for (i = 1; i <= added; i++) print part[i]
}

function add(line,    is_changed) {
    $0 = line
    path = entry_path()
    if ($2 == "open") {
        if (mode == "quiet") refuse(path " is open for writing")
        if (path in saved) { rewriting = path; part[++added] = saved[path] }
        return
    }
    is_changed = saved_version[path] != version()
    if (is_changed && path in saved && is_state($2, path)) replaced = path
    $7 = $2 == "dir" ? "" : is_changed ? new_data : data[path]
    part[++added] = $0
}

# Leaves out the steps that were written after the marker. Any other such change has replaced what it marked.
function leave_out_unmarked(    i, marked_steps, step) {
    for (i = 1; i <= count; i++) {
        $0 = entry[i]
        if ($2 == "dir" || $2 == "log") continue
        step = step_of(path = entry_path())
        if ($5 + 0 <= marked_at + 0) marked_steps[step]
        else if (step >= 0 && !(path in saved)) delete entry[i]
        else if ($2 != "file" || is_state($2, path)) refuse(path " has changed since " MARKER " was written")
    }
    for (i = 1; i <= count; i++) {
        $0 = i in entry ? entry[i] : ""
        if ((step = step_of(entry_path())) >= 0 && !(step in marked_steps)) delete entry[i]
    }
}
