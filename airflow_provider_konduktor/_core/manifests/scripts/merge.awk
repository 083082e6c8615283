# Joins the ranks' parts into one list of entries, or refuses them if their shards are from different steps.
# `head` is the last save, and `refused` has the parts that were last refused. The entries that rank 0 has
# deleted on the other ranks' behalf go to the file `deleted_file`. With `has_succeeded`, nothing is refused.

input == "head" {
    path = entry_path()
    old_data[$1, path] = $7
    if ($2 == "dir" && $1 == 0) had_folder[path]
    if (is_state($2, path)) {
        head_owners[$1]
        count_step("head")
        old_time[$1, path] = $5
    }
}
input == "refused" { refused_data[$1, entry_path()] = $7 }
input == "part" {
    entry[++count] = $0
    path = entry_path()
    if ($1 == 0) rank_0_has[path]
    if ($2 == "dir" && (step = step_of(path)) >= 0 && step_path == path) step_folder[$1, path] = step
}

END {
    static = header["head", "static"]
    apply_deletions()
    if (!has_succeeded) {
        if (!is_marked()) {
            leave_out_unfinished_step()
            check_rewritten_shards()
        }
        add_missing_ranks()
    }
    print "#static", static
    for (i = 1; i <= count; i++) if (i in entry) print entry[i]
}

# On a shared disk, a folder that rank 0 removes takes the other ranks' files with it. Rank 0 has removed a folder
# if the last save has it. Or, since a step may come and go between two saves, if both have a later step beside it.
function apply_deletions(    key, fields, common, i, folder) {
    for (key in step_folder) {
        split(key, fields, SUBSEP)
        if (fields[2] in rank_0_has && step_folder[key] > common[fields[1], pattern_of(fields[2])])
            common[fields[1], pattern_of(fields[2])] = step_folder[key]
    }
    for (i = 1; i <= count; i++) {
        $0 = entry[i]
        for (folder = path = entry_path(); $1 != 0 && folder != "" && i in entry; folder = parent(folder)) {
            if (folder in rank_0_has) break
            if (is_renamed(folder) && !warnings++)
                print "konduktor: warning: rank 0 has renamed " folder ", but the files of rank " $1 " in it are on " \
                    "another node. Such a trainer needs a volume at /konduktor/checkpoint" >"/dev/stderr"
            is_old_step = ($1, folder) in step_folder && step_folder[$1, folder] < common[$1, pattern_of(folder)]
            is_unchanged = ($1, path) in old_data && old_data[$1, path] == $7 ""
            if (is_old_step || (folder in had_folder && is_unchanged)) {
                print >deleted_file
                delete entry[i]
            }
        }
    }
}

# Returns whether rank 0 has a step's temporary folder under its final name.
function is_renamed(folder,    name) {
    name = folder
    return ($1, folder) in step_folder && gsub(/\.?te?mp[-_]|[-_.]te?mp$/, "", name) && name in rank_0_has
}

# Returns whether every rank has a marker. Refuses markers whose contents differ.
function is_marked(    rank, marked, label) {
    for (rank = 0; rank < ranks; rank++) {
        if (!(("part", "marker " rank) in header)) continue
        if (marked++ && label != header["part", "marker " rank]) refuse("the ranks' files " MARKER " differ")
        label = header["part", "marker " rank] ""
    }
    return marked == ranks
}

# Counts this entry's rank for its step, in the save `save`. Only steps that are named alike form a series.
function count_step(save,    step, series) {
    if ((step = step_of(path)) < 0) return
    series = pattern_of(step_path)
    if (!((save, series, step, $1) in has_step)) ranks_of_step[save, series, step]++
    has_step[save, series, step, $1]
    if (!((save, series) in last_step) || step > last_step[save, series]) last_step[save, series] = step
    if (save == "part") all_series[series]
    if (save == "part" && step > last_step["head", series] + 0) new_step_bytes = max(new_step_bytes, $4)
}

# Leaves out the last step of a series if fewer ranks have it than had the step before it.
function leave_out_unfinished_step(    i, series, last, before, key, fields, has_it, had_before) {
    for (i = 1; i <= count; i++) {
        $0 = i in entry ? entry[i] : ""
        if (is_state($2, path = entry_path())) count_step("part")
    }
    for (series in all_series) {
        last = last_step["part", series]
        before = -1
        for (key in has_step) {
            split(key, fields, SUBSEP)
            if (fields[2] == series && fields[3] + 0 < last && fields[3] + 0 > before) before = fields[3] + 0
        }
        has_it = ranks_of_step["part", series, last]
        had_before = max(ranks_of_step["part", series, before], ranks_of_step["head", series, before])
        if (has_it >= had_before) continue
        if (ranks_of_step["part", series, before] < had_before) refuse("only some ranks have written step " last)
        for (i = 1; i <= count; i++) {
            $0 = i in entry ? entry[i] : ""
            if (step_of(entry_path()) == last && pattern_of(step_path) == series) delete entry[i]
        }
    }
}

# Checks the files that several ranks rewrite under fixed names, such as shard0 and shard1. Only their times say
# which step they are from.
function check_rewritten_shards(    i, set, key, fields, seen) {
    for (i = 1; i <= count; i++) {
        $0 = i in entry ? entry[i] : ""
        if (!(($1, path = entry_path()) in old_time)) continue
        key = (set = pattern_of(path)) SUBSEP $1
        if (!(key in seen)) { seen[key]; owners[set]++ }
        if (old_data[$1, path] == $7 "") continue
        if (!(key in written_at)) writers[set]++
        example[set] = path
        written_at[key] = max(written_at[key], $5)
        last_written_at[key] = max(last_written_at[key], old_time[$1, path])
        if (($1, path) in refused_data && refused_data[$1, path] != $7 "" && refused_data[$1, path] != old_data[$1, path])
            has_gone_on = 1
        bytes[set] = max(bytes[set], $4)
    }
    for (set in writers) {
        # These are no shards if a rank has gone on without the others, or if the checkpoint is in a new step.
        if (owners[set] < 2 || index(static, "<" set ">") || new_step_bytes >= bytes[set] && new_step_bytes) continue
        if (writers[set] == owners[set]) {
            if (!has_gone_on && !were_written_together(set)) refuse("the ranks wrote their " example[set] " at different times")
        } else if (has_gone_on) static = static "<" set ">"
        else refuse("only some ranks have rewritten their " example[set])
    }
}

function were_written_together(set,    rank, key, time, after_stop, is_slow, first, last, old_first, old_last) {
    is_slow = 1
    for (rank = 0; rank < ranks; rank++) {
        if (!((key = set SUBSEP rank) in written_at)) continue
        time = written_at[key]
        if (("part", "stop " rank) in header && time >= header["part", "stop " rank] + 0) after_stop++
        if (time - last_written_at[key] < 2 * period) is_slow = 0
        first = min(first, time); last = max(last, time)
        old_first = min(old_first, last_written_at[key]); old_last = max(old_last, last_written_at[key])
    }
    if (after_stop) return after_stop == writers[set]
    # A trainer that let a whole period pass without a change has written one step since, and not several.
    return is_slow || last - first <= 2 * (old_last - old_first) + 0.5
}

# A rank on a lost node has no part. The others' parts are enough if it has never held training state.
function add_missing_ranks(    rank, owner, has_state) {
    for (owner in head_owners) has_state = 1
    for (rank = 0; rank < ranks; rank++) {
        if (("part", "rank " rank) in header) continue
        if (!has_state || rank in head_owners) refuse("rank " rank " did not save its files")
        while ((getline <head_file) > 0) if ($1 == rank "") entry[++count] = $0
        close(head_file)
    }
}

function max(a, b) { return a + 0 > b + 0 ? a + 0 : b + 0 }
function min(a, b) { return a == "" || b + 0 < a + 0 ? b + 0 : a + 0 }
