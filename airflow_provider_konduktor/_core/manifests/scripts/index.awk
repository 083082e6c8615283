# Prints the index of the save `round`, from the merged entries and the last save, `head`. Its headers are:
#
#   kept      this save and the two before it. A save in which no state changed takes the place of the last
#   origin    what `kept` was when a trainer last made progress. A fallback chooses among these saves
#   progress  whether this run has written a new checkpoint
#   changes   in how many of this run's saves the state changed
#   first     whether this may be the work's first step
#   time, recipe, ranks    when the state was last written, and the job's digests and size at that time
#   size, job, choice, choices    see choose_save in runs.sh

input == "head" && is_state($2, path = entry_path()) {
    old[$1, $7, path]
    old_count++
    old_patterns[pattern_of(path)]
    if ($4 + 0 > largest) largest = $4 + 0
}

input == "merged" {
    entry[++count] = $0
    if (!is_state($2, path = entry_path())) next
    state_count++
    if ($5 + 0 > written_at) written_at = $5 + 0
    if (($1, $7, path) in old) next
    new_count++
    new_bytes += $4
    if (pattern_of(path) in old_patterns) is_later_step = 1
}

END {
    if (old_count && !state_count) refuse("the folder holds no checkpoint any more")
    is_changed = new_count || state_count != old_count
    split(header["head", "kept"], earlier, " ")
    kept = round " " (is_changed && old_count ? earlier[1] " " earlier[2] : earlier[2] " " earlier[3])
    changes = header["head", "changes"] + (new_count > 0)
    # A small file that is written once may be something that the trainer writes as it starts.
    has_progress = header["head", "progress"] || changes > 1 || (new_count && new_bytes * 100 >= largest)
    is_first = !old_count || (header["head", "first"] && !is_later_step && state_count - new_count == old_count)
    print "#kept", kept
    print "#origin", has_progress ? kept : header["head", "origin"]
    print "#progress", has_progress + 0
    print "#changes", changes
    print "#first", is_first
    print "#time", is_changed ? sprintf("%.0f", int(written_at)) : header["head", "time"]
    print "#recipe", is_changed ? recipe : header["head", "recipe"]
    print "#ranks", is_changed ? ranks : header["head", "ranks"]
    print "#static", header["merged", "static"]
    print "#size", header["head", "size"]
    print "#job", header["head", "job"]
    print "#choice", has_progress ? 0 : header["head", "choice"]
    print "#choices", header["head", "choices"]
    for (i = 1; i <= count; i++) print entry[i]
}
