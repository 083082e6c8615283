# shellcheck shell=sh
# Records the commands of `setup` and `run` that fail. shell/failures.py adds the calls to the user's script.
# This runs in the user's own shell, so it must bear any IFS, `set -e` and `set -u`.
#
# A command is described by three arguments, RULE LINE NAME. RULE says when its failure fails the job:
#   always, crash or never
#   ,head   A reader of its output may leave early.
#   ,kill   It runs in the background of a script that kills processes.
# Each line of the record is `fatal` or `passed`, then LINE, the exit code and NAME. entrypoint.sh reads it.

_k_record=${0%/job/*}/state/failures
_k_recorded=
_k_jobs=
_k_excused=
_k_last_try=

# For a script that exports its functions, whose checks then run in another bash.
# shellcheck disable=SC3045 # Only bash gets here.
_k_export() {
    export -f _k_ran _k_tried _k_check_last_try _k_piped _k_piped_ran _k_find_self _k_started _k_look_up \
        _k_wait_for _k_check_jobs _k_wait _k_kill _k_finish
    export _k_record _k_recorded _k_jobs _k_excused _k_last_try
}

# RULE LINE NAME STATUS. Returns STATUS.
_k_ran() {
    case $1:$4 in
        # 141 is SIGPIPE.
        *:0 | *:141 | *,kill:129 | *,kill:130 | *,kill:137 | *,kill:143) return "$4" ;;
        # SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGKILL, SIGSEGV and SIGSYS.
        always* | crash*:13[2-79] | crash*:159) set -- "fatal $2 $4 $3" "$4" ;;
        *) set -- "passed $2 $4 $3" "$4" ;;
    esac
    case $_k_recorded in
        *"<$1>"*) ;;
        *) _k_recorded="$_k_recorded<$1>" && command printf '%s\n' "$1" >>"$_k_record" ;;
    esac
    return "$2"
}

# RULE LINE NAME STATUS, for a command that a loop runs until it succeeds. Returns STATUS.
_k_tried() {
    _k_last_try="$1 $2 '$3' $4"
    return "$4"
}

# After that loop. Returns $1.
_k_check_last_try() {
    [ -z "$_k_last_try" ] || eval "_k_ran $_k_last_try" || :
    _k_last_try=
    return "$1"
}

# RULE LINE NAME, in the subshell of one command of a pipeline. A trap also runs after `set -e` has ended it.
_k_piped() {
    # shellcheck disable=SC2064 # The arguments are gone by then.
    trap "{ _k_piped_ran $1 $2 '$3' \$? || :; } 2>/dev/null" EXIT
    # The script waits for this subshell, which must so outlive a command that saves after SIGTERM.
    trap 'trap - EXIT; exit' TERM
    # shellcheck disable=SC3047 # Without this subshell, bash would not run that trap here.
    [ -z "${BASH_VERSION-}" ] || trap - ERR
    case $1 in *,kill) _k_find_self && : >>"$_k_record.subshell-$_k_self" ;; esac
}

_k_piped_ran() {
    # Python and others ignore SIGPIPE, and exit with 1 or 120 when a write fails.
    case $1:$4 in *,head*:1 | *,head*:120) (trap '' PIPE && command printf '\n') || return 0 ;; esac
    _k_ran "$@"
}

# $$ is the same in a subshell, which cannot wait for its parent's jobs.
_k_find_self() {
    IFS=' ' read -r _k_self _k_rest 2>/dev/null </proc/self/stat || _k_self=0
}

# RULE LINE NAME, for the background job that has just started.
_k_started() {
    _k_find_self
    eval "_k_job_$!=\"$_k_self $1 $2 '$3'\""
    _k_jobs="$_k_jobs$! "
}

# Sets _k_job to the description of this shell's job $1. Fails if there is none.
_k_look_up() {
    case $1 in '' | *[!0-9]*) return 1 ;; esac
    _k_find_self
    eval "_k_job=\${_k_job_$1-}"
    [ "${_k_job%% *}" = "$_k_self" ] && _k_job=${_k_job#* }
}

# Waits for the process $1, and sets _k_status. $2 is `tested` or `untested`. Fails if a trap ended the wait.
_k_wait_for() {
    _k_status=0
    wait "$1" || _k_status=$?
    ! { [ "$_k_status" -gt 128 ] && kill -0 "$1" 2>/dev/null; } || return 1
    _k_look_up "$1" || return 0
    unset "_k_job_$1"
    case $2$_k_excused in
        tested* | *"<$_k_status>"*) ;;
        *) eval "_k_ran $_k_job $_k_status" || : ;;
    esac
}

# Checks `all` jobs, or those that have `ended`.
_k_check_jobs() {
    _k_left=$_k_jobs
    while [ -n "$_k_left" ]; do
        _k_pid=${_k_left%% *} _k_left=${_k_left#* }
        if _k_look_up "$_k_pid" && { [ "$1" = all ] || ! kill -0 "$_k_pid"; }; then
            _k_wait_for "$_k_pid" untested || return
        fi
    done
}

# Takes the place of `wait`, which returns only one job's status. Its own arguments follow ours.
_k_wait() {
    # The script's traps run during the wait, so standard error stays and `set -x` is turned off.
    { _k_options=$- && set +x; } 2>/dev/null
    _k_use=$1 _k_waiter="$2 $3 '$4'" _k_status=0
    shift 4
    case ${1-} in
        '') if _k_check_jobs all; then wait && _k_status=0 _k_jobs= || _k_status=$?; fi ;;
        -* | %*)
            wait "$@" || _k_status=$?
            [ "$_k_use" = tested ] || [ "$_k_status" = 127 ] || eval "_k_ran $_k_waiter $_k_status" || :
            # Which job that was is not known. A later wait for it gives the same status, or 127.
            _k_excused="$_k_excused<$_k_status><127>"
            ;;
        *)
            while [ $# -gt 1 ] && _k_wait_for "$1" untested; do shift; done
            [ $# -gt 1 ] || _k_wait_for "$1" "$_k_use" || :
            ;;
    esac
    {
        case $_k_options in *x*) set -x ;; esac
        return "$_k_status"
    } 2>/dev/null
}

# Takes the place of `kill`. However a job that the script has ended then exits, that is no failure.
_k_kill() {
    {
        _k_children=
        for _k_pid; do
            case $_k_pid in %*) _k_pid=$(jobs -p "$_k_pid") || : ;; esac
            # The signal is meant for the command in the subshell that _k_piped has.
            [ ! -e "$_k_record.subshell-$_k_pid" ] || _k_children="$_k_children $(cat "/proc/$_k_pid/task/$_k_pid/children")" || :
        done
    } 2>/dev/null
    eval "kill \"\$@\" $_k_children" || return
    {
        for _k_pid; do
            [ "$1" = -0 ] || ! _k_look_up "$_k_pid" || unset "_k_job_$_k_pid"
        done
    } 2>/dev/null
}

# As the script ends. Returns the status that it was called with.
_k_finish() {
    set -- $?
    _k_check_jobs ended || :
    return "$1"
}
