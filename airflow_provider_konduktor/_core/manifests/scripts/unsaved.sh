# shellcheck shell=sh disable=SC2154 # entrypoint.sh sets the names.
# Fails a job that has no bucket and writes outputs, since they would go with its pod.

# Counts the files under $1 that hold anything, and names the first few.
_k_count_outputs() {
    for _k_file in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        if [ -d "$_k_file" ] && [ ! -L "$_k_file" ]; then
            _k_count_outputs "$_k_file"
        elif [ -s "$_k_file" ] && [ "$_k_file" != "$_k_home/output/result.json" ]; then
            _k_count=$((_k_count + 1))
            _k_example=${_k_example:-$_k_file}
            [ "$_k_count" -gt 5 ] || _k_names="${_k_names:+$_k_names, }${_k_file#"$_k_home/output/"}"
        fi
    done
}

_k_has_outputs() {
    _k_count=0 _k_names='' _k_example=''
    _k_count_outputs "$_k_home/output"
    [ "$_k_count" -gt 0 ]
}

# No restart would help, so the JobSet fails for good.
_k_fail_as_unsaved() {
    _k_has_outputs
    [ "$_k_count" -le 5 ] || _k_names="$_k_names and $((_k_count - 5)) more"
    _k_say "there is no bucket for these files in \$KONDUKTOR_OUTPUT_DIR: $_k_names"
    _k_step=unsaved
    _k_write_report ended
    exit "$_k_give_up"
}

# So that a job fails at its first checkpoint, and not after days. A file must last from one look to the
# next, since result.json may be written under another name first.
_k_watch_outputs() {
    [ -n "$_KONDUKTOR_NO_BUCKET" ] || return 0
    trap _k_fail_as_unsaved USR2
    (
        _k_example=
        while _k_tool sleep 10 2>/dev/null; do
            [ ! -s "$_k_example" ] || kill -USR2 $$
            _k_has_outputs
        done
    ) &
}
