# shellcheck shell=sh
# The termination message: how this rank ended and, on rank 0, its result. jobs/report.py reads it.

# Kubernetes cuts a message at 4096 bytes, or sooner in a pod of many containers.
_k_inline_bytes=${_KONDUKTOR_INLINE_BYTES:-2048}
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
    if [ "$_k_size" -le "$_k_inline_bytes" ]; then
        _k_report="$_k_report,\"value\":$_k_value"
    elif [ "$_k_size" -gt "$_k_result_bytes" ]; then
        _k_report="$_k_report,\"error\":\"ResultTooLarge\",\"size\":$_k_size"
    elif _k_sum=$(_k_tool sha256sum <"$_k_result" 2>/dev/null) &&
        _k_frames=$(_k_tool base64 <"$_k_result" 2>/dev/null); then
        # One short write for each frame, so that another process's output cannot land inside one.
        for _k_frame in $_k_frames; do
            printf '::konduktor-result::%s\n' "$_k_frame"
        done
        _k_report="$_k_report,\"sha256\":\"${_k_sum%% *}\""
    else
        _k_report="$_k_report,\"error\":\"ResultNeedsTools\",\"size\":$_k_size"
    fi
}
