# shellcheck shell=sh
# Ends the user's processes and waits for them, with /proc and the shell's builtins alone.

# Sets _k_parent and _k_session. Fails for a process that has ended.
_k_inspect() {
    { read -r _k_stat <"/proc/$1/stat"; } 2>/dev/null || return 1
    # shellcheck disable=SC2086 # The fields after the program's name, which may hold anything.
    set -- ${_k_stat##*) }
    _k_parent=$2
    _k_session=$4
    # A process whose first thread has ended looks like a zombie while its other threads work.
    [ "$1" != Z ] || [ "${18}" -gt 1 ]
}

# Adds our descendants to _k_family, except the barrier's server. A member stays one when its parent ends.
_k_find_family() {
    _k_before=
    while [ "$_k_before" != "$_k_family" ]; do
        _k_before=$_k_family
        for _k_pid in /proc/[0-9]*; do
            _k_pid=${_k_pid#/proc/}
            case " $$ $_k_server $_k_family " in *" $_k_pid "*) continue ;; esac
            _k_inspect "$_k_pid" || continue
            case " $$ $_k_family " in *" $_k_parent "*) _k_family="$_k_family $_k_pid" ;; esac
        done
    done
}

# Sets _k_living to the living members: "all" of them, or those in our own session.
_k_find_living() {
    _k_find_family
    _k_living=
    for _k_pid in $_k_family; do
        if _k_inspect "$_k_pid" && { [ "$1" = all ] || [ "$_k_session" = "$_k_own_session" ]; }; then
            _k_living="$_k_living $_k_pid"
        fi
    done
}

# Our own session goes first. A launcher such as torchrun passes the signal on to the sessions that it
# made, and a second one could interrupt their saving. What is left after that, such as a daemon, is next.
_k_end_processes() {
    _k_family=" "
    _k_inspect $$ || {
        kill -TERM "$_k_child" && wait "$_k_child"
        return
    }
    _k_own_session=$_k_session
    for _k_which in session all; do
        _k_find_living "$_k_which"
        # shellcheck disable=SC2086 # A list of process ids.
        kill -TERM $_k_living 2>/dev/null
        while [ -n "$_k_living" ]; do
            _k_tool sleep 0.1 2>/dev/null
            _k_find_living "$_k_which"
        done
    done
}
