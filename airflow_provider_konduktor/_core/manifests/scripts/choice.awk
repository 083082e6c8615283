# Prints the entries that a run could restore from the index `save`, for a job of `ranks` ranks. It exits with 1
# if the save has no such choice. `take` is one of:
#   all             The save as it is.
#   earlier_steps   The save without its last step, which may be half written.
#   nothing         No checkpoint at all, if the save may hold only the work's first step.
# The logs come from `head`, the latest save, since they do not go back with the checkpoint on a disk either.

BEGIN { last_step = step_before = -1 }

input == "save" {
    entry[++count] = $0
    if ((path = entry_path()) == MARKER) is_marked = 1
    if ($2 == "log" || (step = step_of(path)) < 0) next
    if (step > last_step) last_step = step
    if (is_state($2, path) && !((step, $1) in has_step)) { has_step[step, $1]; ranks_of_step[step]++ }
}
input == "head" && $2 == "log" { logs[++log_count] = $0 }

END {
    for (step in ranks_of_step) if (step + 0 < last_step && step + 0 > step_before) step_before = step + 0
    if (take != "all" && is_marked) exit 1
    if (take == "nothing" && !header["save", "first"]) exit 1
    if (take == "earlier_steps" && !has_earlier_step()) exit 1
    for (i = 1; i <= count; i++) {
        $0 = entry[i]
        path = entry_path()
        if ($2 == "log" || take == "nothing" || (take == "earlier_steps" && step_of(path) == last_step)) continue
        add()
        if ($2 == "dir") folders[path]
        if (is_state($2, path) && $5 + 0 >= newest_at + 0) { newest_at = $5; newest = $7 "/" path }
        if ((step = step_of(path)) > newest_step) newest_step = step
    }
    for (i = 1; i <= log_count; i++) {
        $0 = logs[i]
        path = entry_path()
        if (parent(path) == "" || parent(path) in folders) add()
    }
    # Two choices with the same last step and the same newest file are the same checkpoint.
    print "#newest", newest_step " " newest
    split("first time recipe ranks static", keys, " ")
    for (i in keys) print "#" keys[i], header["save", keys[i]]
}

# Files such as ckpt_0.pt and ckpt_1.pt may be numbered by rank, and are then not steps.
function has_earlier_step(    key, fields) {
    for (key in has_step) {
        split(key, fields, SUBSEP)
        if (fields[1] == last_step && !((step_before, fields[2]) in has_step)) return 0
    }
    return step_before >= 0
}

function add() {
    $1 %= ranks
    if (!(($1, path) in added)) print
    added[$1, path]
}
