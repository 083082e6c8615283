# shellcheck shell=sh
# Ends the user's processes and waits for them, with /proc and the shell's builtins alone.

# Sets _k_parent and _k_program. Fails for a process that has ended.
_k_inspect() {
    { read -r _k_stat <"/proc/$1/stat"; } 2>/dev/null || return 1
    _k_program=${_k_stat#*(}
    _k_program=${_k_program%)*}
    # shellcheck disable=SC2086 # The fields after the program's name, which may hold anything.
    set -- ${_k_stat##*) }
    _k_parent=$2
    # A process whose first thread has ended looks like a zombie while its other threads work.
    [ "$1" != Z ] || [ "${18}" -gt 1 ]
}

_k_among() {
    case " $2 " in *" $1 "*) ;; *) return 1 ;; esac
}

# Brings _k_family up to date: our living descendants, except the barrier's server and the saver.
_k_find_family() {
    _k_before=$_k_family
    _k_family=
    for _k_pid in $_k_before; do
        _k_inspect "$_k_pid" && _k_family="$_k_family $_k_pid"
    done
    _k_before=none
    while [ "$_k_before" != "$_k_family" ]; do
        _k_before=$_k_family
        for _k_pid in /proc/[0-9]*; do
            _k_pid=${_k_pid#/proc/}
            _k_among "$_k_pid" "$$ $_k_server $_k_saver $_k_family" && continue
            _k_inspect "$_k_pid" && _k_among "$_k_parent" "$$ $_k_family" && _k_family="$_k_family $_k_pid"
        done
    done
}

# shellcheck disable=SC3013 # dash, ash and bash all have -ef.
_k_is_shell() {
    [ "/proc/$1/exe" -ef /bin/sh ] || [ "/proc/$1/exe" -ef "$_k_shell" ]
}

# Such as the tee of `train | tee log`. It ends with its input, and any sooner would break the saver's pipe.
_k_is_filter() {
    [ -p "/proc/$1/fd/0" ] && _k_among "$_k_program" "tee cat ts grep sed awk gawk mawk tr cut gzip"
}

_k_tick() {
    read -r _k_now _ </proc/uptime
    _k_now=${_k_now%.*}
}

# SIGTERM goes to the commands that the script started, and not to their own children: torchrun passes it
# on itself, and a data loader's worker that died would break the save. A child gets it if its parent ends.
# What is left at _k_deadline is killed, and $1 is then said.
_k_end_processes() {
    _k_family=$_k_child
    _k_told=
    _k_shells=
    _k_find_family
    while [ -n "$_k_family" ]; do
        _k_tick
        if [ "$_k_now" -gt "$_k_deadline" ]; then
            [ -z "$1" ] || _k_say "$1"
            # shellcheck disable=SC2086 # A list of process ids.
            kill -KILL $_k_family 2>/dev/null
            _k_killed=killed
            return
        fi
        _k_next=
        for _k_pid in $_k_family; do
            _k_among "$_k_pid" "$_k_told" && continue
            _k_inspect "$_k_pid" || continue
            _k_is_filter "$_k_pid" && continue
            _k_among "$_k_parent" "$_k_family" && ! _k_among "$_k_parent" "$_k_shells" && continue
            _k_next="$_k_next $_k_pid"
            # A shell passes nothing on, and runs its trap only once its command has ended.
            _k_is_shell "$_k_pid" && _k_shells="$_k_shells $_k_pid"
        done
        # shellcheck disable=SC2086 # A list of process ids.
        kill -TERM $_k_next 2>/dev/null
        _k_told="$_k_told$_k_next"
        # What a shell starts from now on is its answer to the signal.
        _k_shells=
        _k_tool sleep 0.1 2>/dev/null
        _k_find_family
    done
}
