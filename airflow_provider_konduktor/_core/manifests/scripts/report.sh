# shellcheck shell=sh
# Writes the termination message: how this rank ended and, on rank 0, its result.
# _core/pods/termination_message.py reads it.

# Kubernetes cuts a termination message at 4096 bytes, and divides 12 KiB among all of a pod's containers.
# Webhooks may add containers that the manifest did not count, so a result that seems to fit may be cut.
_k_inline_bytes=${_KONDUKTOR_INLINE_BYTES:-2048}
# A result of this size fits even in a pod of 30 containers. A larger result is also printed to the log.
_k_always_fits_bytes=256
# A result of this size fits in a pod of 10 containers. A larger result must survive log rotation.
_k_usually_fits_bytes=1024
_k_max_result_bytes=49152

# $1 is "ended", or "stopped" for a rank that the cluster brought down.
_k_write_report() {
    _k_report="{\"exit\":${_k_exit_code:-null},\"step\":\"$_k_step\",\"how\":\"$1\",\"first\":\"$_k_first_event\""
    [ -z "$_k_kept_outputs" ] || _k_report="$_k_report,\"has_outputs\":true"
    _k_result=$_k_home/output/result.json
    if [ "$1 $_k_exit_code $_KONDUKTOR_RANK" = "ended 0 0" ] && [ -e "$_k_result" ]; then
        _k_add_result
    fi
    printf '%s}' "$_k_report" >"$_KONDUKTOR_REPORT"
}

# Adds result.json to _k_report, prints it to the log, or does both, depending on its size.
_k_add_result() {
    if [ ! -f "$_k_result" ] || [ ! -r "$_k_result" ]; then
        _k_report="$_k_report,\"error\":\"ResultUnreadable\""
        return
    fi
    _k_size=$(_k_tool wc -c <"$_k_result" 2>/dev/null) || _k_size=0
    if [ "$_k_size" -le "$_k_inline_bytes" ]; then
        _k_value=
        while IFS= read -r _k_line || [ -n "$_k_line" ]; do
            _k_value="$_k_value$_k_line
"
        done <"$_k_result"
        [ "$_k_size" -gt 0 ] || _k_size=${#_k_value}
    fi
    if [ "$_k_size" -gt "$_k_max_result_bytes" ]; then
        _k_report="$_k_report,\"error\":\"ResultTooLarge\",\"size\":$_k_size"
        return
    fi
    if [ "$_k_size" -gt "$_k_always_fits_bytes" ] || [ "$_k_size" -gt "$_k_inline_bytes" ]; then
        if _k_sum=$(_k_tool sha256sum <"$_k_result" 2>/dev/null) && _k_frames=$(_k_tool base64 <"$_k_result" 2>/dev/null); then
            _k_report="$_k_report,\"sha256\":\"${_k_sum%% *}\""
            _k_print_frames
            [ "$_k_size" -le "$_k_usually_fits_bytes" ] || _k_reprint_after_rotation
        elif [ "$_k_size" -gt "$_k_inline_bytes" ]; then
            _k_report="$_k_report,\"error\":\"ResultNeedsTools\",\"size\":$_k_size"
        fi
    fi
    [ "$_k_size" -gt "$_k_inline_bytes" ] || _k_report="$_k_report,\"value\":$_k_value"
}

# Prints the result's base64 lines as frames, after an empty frame that marks the start. Each frame is one
# short write, so that another process's output cannot land inside it.
_k_print_frames() {
    for _k_frame in '' $_k_frames; do
        printf '::konduktor-result::%s\n' "$_k_frame"
    done
}

# The API serves only a container's newest log file, and the kubelet, which checks every 10 s, rotates a file
# at 10 MiB. So this waits for one such check while almost nothing is printed, and prints the result again.
_k_reprint_after_rotation() {
    _k_read_uptime
    _k_deadline=$((_k_now + 5))
    _k_terminate_processes
    # wchar counts all that the exited children wrote. 200 kB cannot fill a log file, even as empty lines.
    { read -r _ && read -r _ _k_written; } 2>/dev/null </proc/$$/io || _k_written=0
    [ "$_k_written" = 0 ] || [ "$_k_written" -gt 200000 ] || return 0
    for _ in 1 2 3 4 5 6 7 8 9 10 11 12; do
        _k_tool sleep 1 2>/dev/null
        # An empty frame is hidden from the task log, but counts as output for job_config.stall_seconds.
        printf '::konduktor-result::\n'
    done
    _k_print_frames
}
