# shellcheck shell=sh
# The termination message: how this rank ended and, on rank 0, its result. jobs/report.py reads it.

# Kubernetes cuts a message at 4096 bytes, and shares 12 KiB among a pod's containers, injected ones too.
_k_inline_bytes=${_KONDUKTOR_INLINE_BYTES:-2048}
# A result of this size fits in a pod of 30 containers. A larger one also goes in the log.
_k_certain_bytes=256
# A result of this size fits in a pod of 10. A larger one must outlast a rotation of the log.
_k_likely_bytes=1024
_k_result_bytes=49152

# $1 is "ended", or "stopped" for a rank that the cluster brought down.
_k_write_report() {
    _k_report="{\"exit\":${_k_code:-null},\"step\":\"$_k_step\",\"how\":\"$1\",\"first\":\"$_k_first\""
    _k_result=$_k_home/output/result.json
    if [ "$1 $_k_code $_KONDUKTOR_RANK" = "ended 0 0" ] && [ -e "$_k_result" ]; then
        _k_add_result
    fi
    printf '%s}' "$_k_report" >"$_KONDUKTOR_REPORT"
}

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
    if [ "$_k_size" -gt "$_k_result_bytes" ]; then
        _k_report="$_k_report,\"error\":\"ResultTooLarge\",\"size\":$_k_size"
        return
    fi
    if [ "$_k_size" -gt "$_k_certain_bytes" ] || [ "$_k_size" -gt "$_k_inline_bytes" ]; then
        if _k_sum=$(_k_tool sha256sum <"$_k_result" 2>/dev/null) && _k_frames=$(_k_tool base64 <"$_k_result" 2>/dev/null); then
            _k_report="$_k_report,\"sha256\":\"${_k_sum%% *}\""
            _k_print_frames
            [ "$_k_size" -le "$_k_likely_bytes" ] || _k_outlast_rotation
        elif [ "$_k_size" -gt "$_k_inline_bytes" ]; then
            _k_report="$_k_report,\"error\":\"ResultNeedsTools\",\"size\":$_k_size"
        fi
    fi
    [ "$_k_size" -gt "$_k_inline_bytes" ] || _k_report="$_k_report,\"value\":$_k_value"
}

# One short write for each frame, so that another process's output cannot land inside one. An empty frame
# begins each copy of the result.
_k_print_frames() {
    for _k_frame in '' $_k_frames; do
        printf '::konduktor-result::%s\n' "$_k_frame"
    done
}

# Only a container's newest log file can be read. The kubelet looks every 10 s, and starts a new file once one
# has 10 MiB. So the rank lets such a look pass while nothing is printed, and then prints the result again.
_k_outlast_rotation() {
    _k_tick
    _k_deadline=$((_k_now + 5))
    _k_end_processes
    # What all ended processes have written, anywhere. So little cannot fill a log, even as empty lines.
    { read -r _ && read -r _ _k_written; } 2>/dev/null </proc/$$/io || _k_written=0
    [ "$_k_written" = 0 ] || [ "$_k_written" -gt 200000 ] || return 0
    for _ in 1 2 3 4 5 6 7 8 9 10 11 12; do
        _k_tool sleep 1 2>/dev/null
        # The task log leaves this out, and job_config.stall_seconds counts it as output.
        printf '::konduktor-result::\n'
    done
    _k_print_frames
}
