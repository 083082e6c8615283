# shellcheck shell=sh disable=SC2154 # entrypoint.sh sets the names.
# Shows progress bars in the log. The container runtime logs nothing until a line ends, and a bar that redraws
# itself after a carriage return ends none. So `tee` keeps the latest output of the user's script in a file, and
# a loop ends the line whenever that output ends in a bar.

_k_tee_pid=
_k_bar_pid=

# Starts a `tee` for one script, and sets _k_output to the FIFO to write to. An image may lack the tools.
_k_start_tee() {
    _k_output=
    [ -z "$_KONDUKTOR_SERVES" ] && { _k_tool tee </dev/null && _k_tool mkfifo "$_k_state/$1.output"; } 2>/dev/null || return 0
    _k_output=$_k_state/$1.output
    (
        # It must outlive the script, even one that signals its whole process group.
        trap '' HUP TERM
        PATH=$_k_tools:$PATH:/usr/bin:/bin exec tee -a "$_k_state/latest_output" <"$_k_output" 2>/dev/null
    ) &
    _k_tee_pid=$!
    [ -z "$_k_bar_pid" ] || return 0
    _k_end_bars 2>/dev/null &
    _k_bar_pid=$!
}

_k_end_bars() {
    _k_return=$(printf '\r')
    while _k_tool sleep "${_KONDUKTOR_PROGRESS_SECONDS:-15}"; do
        _k_latest=$(_k_tool tail -c 4096 "$_k_state/latest_output" && echo .)
        : >"$_k_state/latest_output"
        case ${_k_latest##*"
"} in *"$_k_return"*) echo ;; esac
    done
}

# Waits until `tee` has passed on the script's last lines. A process that the script left running keeps the FIFO
# open, so `tee` then gets only a moment.
# shellcheck disable=SC3013 # dash, ash and bash all have -ef.
_k_drain_tee() {
    _k_ticks=0
    while [ -n "$_k_tee_pid" ] && [ "$_k_ticks" -lt 3000 ] && _k_read_stat "$_k_tee_pid"; do
        _k_ticks=$((_k_ticks + 1))
        for _k_file in /proc/[0-9]*/fd/[12]; do
            [ ! "$_k_file" -ef "$_k_output" ] || { _k_ticks=$((_k_ticks + 100)) && break; }
        done
        _k_tool sleep 0.01 2>/dev/null
    done
    _k_tee_pid=
}
