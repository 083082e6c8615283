# The other awk programs are loaded after this one. It reads the lines of a listing, a part or an index:
#
#   RANK|KIND|MODE|SIZE|CTIME|INODE|DATA|PATH    an entry of the checkpoint folder
#   #KEY|VALUE                                   a header
#
# KIND is dir, link, file or log, and in a listing also open. DATA is the folder under data/ that holds a file
# or a log, or a link's target in base64. The variable `input` names the file that is being read.

BEGIN { FS = OFS = "|"; MARKER = ".konduktor-complete" }
/^#/ { header[input, substr($1, 2)] = $2; next }

function entry_path() { return substr($0, length($1 $2 $3 $4 $5 $6 $7) + 8) }

# A program can set a file's size and mtime back, but not its ctime.
function version() { return $3 "|" $4 "|" $5 "|" $6 }

function base_name(path) { sub(/.*\//, "", path); return tolower(path) }

function parent(path) { return sub(/\/[^\/]*$/, "", path) ? path : "" }

function has_log_name(path) {
    path = base_name(path)
    return path ~ /tfevents|\.(log|csv|tsv|jsonl|ndjson|out|err|wandb)(\.[0-9]+)?$/ ||
        path ~ /(^|[-_.])(logs?|stdout|stderr)([-_0-9][^.]*)?(\.txt)?$/
}

# Returns whether a file that stays open, or is appended to, may be a log in spite of its name.
function may_be_log(path, size) {
    path = base_name(path)
    return size < 64 * 2^20 && path !~ /\.(pth?|ckpt|safetensors|bin|distcp|np[yz]|pkl|pickle|joblib|json|tmp)$/ &&
        path !~ /\.(tar|zip|gz|h5|hdf5|keras|msgpack|onnx)$/
}

# Returns whether the entry holds training state. A trainer writes its settings even if it then fails to start.
function is_state(kind, path) {
    path = base_name(path)
    return kind == "file" && path != MARKER &&
        path !~ /\.(ya?ml|toml|ini|cfg|py|md)$|(config|args|hparams|settings)[^.]*\.(json|txt)$/
}

# Returns the name that the shards of one checkpoint have in common, and also its successive steps.
function pattern_of(path) { gsub(/[0-9]+/, "#", path); return path }

# Returns the step that a path belongs to, such as 500 for checkpoint-500/model.pt, or -1. Sets `step_path` to
# the file or folder that has the number.
function step_of(path,    names, count, i, rest, step) {
    count = split(path, names, "/")
    step = -1
    for (i = 1; i <= count && step < 0; i++) {
        step_path = (i > 1 ? step_path "/" : "") names[i]
        rest = tolower(names[i])
        while (match(rest, /(step|iter|iteration|epoch|checkpoint|ckpt)s?[-_=]?[0-9]+/)) {
            step = substr(rest, RSTART, RLENGTH)
            rest = substr(rest, RSTART + RLENGTH)
            sub(/^[^0-9]*/, "", step)
            step += 0
        }
    }
    return step
}

# Ends the program with status 1, and prints only the reason.
function refuse(reason) { print reason; exit 1 }
