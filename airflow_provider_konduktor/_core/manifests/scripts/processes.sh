# shellcheck shell=sh
# Terminates the user's processes and waits for them. To find them, it needs only /proc and shell builtins.

# Sets _k_parent and _k_program for the process $1. Fails if that process has exited.
_k_read_stat() {
    { read -r _k_stat <"/proc/$1/stat"; } 2>/dev/null || return 1
    _k_program=${_k_stat#*(}
    _k_program=${_k_program%)*}
    # shellcheck disable=SC2086 # The fields after the program's name, which may hold anything.
    set -- ${_k_stat##*) }
    _k_parent=$2
    # A process whose first thread has ended looks like a zombie while its other threads work.
    [ "$1" != Z ] || [ "${18}" -gt 1 ]
}

# Succeeds if $1 is one of the words of $2.
_k_in_list() {
    case " $2 " in *" $1 "*) ;; *) return 1 ;; esac
}

# Updates _k_descendants to this shell's live descendants, except the barrier's server or heartbeat, and the
# checkpoint saver.
_k_find_descendants() {
    _k_previous=$_k_descendants
    _k_descendants=
    for _k_pid in $_k_previous; do
        _k_read_stat "$_k_pid" && _k_descendants="$_k_descendants $_k_pid"
    done
    _k_previous=none
    while [ "$_k_previous" != "$_k_descendants" ]; do
        _k_previous=$_k_descendants
        for _k_pid in /proc/[0-9]*; do
            _k_pid=${_k_pid#/proc/}
            _k_in_list "$_k_pid" "$$ $_k_barrier_pid $_k_saver_pid $_k_descendants" && continue
            _k_read_stat "$_k_pid" && _k_in_list "$_k_parent" "$$ $_k_descendants" && _k_descendants="$_k_descendants $_k_pid"
        done
    done
}

# shellcheck disable=SC3013 # dash, ash and bash all have -ef.
_k_is_shell() {
    [ "/proc/$1/exe" -ef /bin/sh ] || [ "/proc/$1/exe" -ef "$_k_shell" ]
}

# Succeeds for a process such as the tee in `train | tee log`. A filter exits when its input ends. A signal
# would end it sooner, and break the pipe of a trainer that is still saving.
_k_is_filter() {
    [ -p "/proc/$1/fd/0" ] && _k_in_list "$_k_program" "tee cat ts grep sed awk gawk mawk tr cut gzip"
}

_k_read_uptime() {
    read -r _k_now _ </proc/uptime
    _k_now=${_k_now%.*}
}

# Sends SIGTERM to the commands that the script started, but not to their children: torchrun forwards the
# signal itself, and a data loader's worker that died would break the save. An orphaned child does get it. At
# _k_deadline, this logs $1 and kills whatever is left.
_k_terminate_processes() {
    _k_descendants=$_k_child_pid
    _k_signalled=
    _k_shells=
    _k_find_descendants
    while [ -n "$_k_descendants" ]; do
        _k_read_uptime
        if [ "$_k_now" -gt "$_k_deadline" ]; then
            [ -z "$1" ] || _k_log "$1"
            # shellcheck disable=SC2086 # A list of process ids.
            kill -KILL $_k_descendants 2>/dev/null
            _k_killed=killed
            return
        fi
        _k_to_signal=
        for _k_pid in $_k_descendants; do
            _k_in_list "$_k_pid" "$_k_signalled" && continue
            _k_read_stat "$_k_pid" || continue
            _k_is_filter "$_k_pid" && continue
            _k_in_list "$_k_parent" "$_k_descendants" && ! _k_in_list "$_k_parent" "$_k_shells" && continue
            _k_to_signal="$_k_to_signal $_k_pid"
            # A shell forwards no signals, and delays its trap until its command exits, so its children need
            # the signal too.
            _k_is_shell "$_k_pid" && _k_shells="$_k_shells $_k_pid"
        done
        # shellcheck disable=SC2086 # A list of process ids.
        kill -TERM $_k_to_signal 2>/dev/null
        _k_signalled="$_k_signalled$_k_to_signal"
        # Any command that a shell starts after this belongs to its trap, and must not be signalled.
        _k_shells=
        _k_tool sleep 0.1 2>/dev/null
        _k_find_descendants
    done
}
