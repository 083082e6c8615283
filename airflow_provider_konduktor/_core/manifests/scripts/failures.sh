# shellcheck shell=sh
# Records the commands of `setup` and `run` that fail. shell/failures.py adds the calls to the user's script.
# This runs in the user's own shell, so it must work with any IFS, `set -e` and `set -u`.
#
# Three arguments describe a command: RULE LINE NAME. RULE says when its failure fails the job. It is `always`,
# `crash` or `never`, and may have these suffixes:
#   ,head   The reader of the command's output may exit early.
#   ,kill   The command runs in the background of a script that kills processes.
# Each line of the failures file is `fatal` or `passed`, LINE, the exit code and NAME. entrypoint.sh reads it.

_k_failures_file=${0%/job/*}/state/failures
_k_recorded=
_k_jobs=
_k_handled_statuses=
_k_last_try=

# Exports these functions, for a script that exports its own functions to another bash.
# shellcheck disable=SC3045 # Only bash gets here.
_k_export() {
    export -f _k_ran _k_tried _k_check_last_try _k_piped _k_piped_ran _k_read_own_pid _k_started _k_find_job \
        _k_wait_for _k_check_jobs _k_wait _k_kill _k_finish
    export _k_failures_file _k_recorded _k_jobs _k_handled_statuses _k_last_try
}

# Takes RULE LINE NAME STATUS, and records the command if it failed. Returns STATUS.
_k_ran() {
    case $1:$4 in
        # 141 is SIGPIPE.
        *:0 | *:141 | *,kill:129 | *,kill:130 | *,kill:137 | *,kill:143) return "$4" ;;
        # A crash is SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGKILL, SIGSEGV or SIGSYS.
        always* | crash*:13[2-79] | crash*:159) set -- "fatal $2 $4 $3" "$4" ;;
        *) set -- "passed $2 $4 $3" "$4" ;;
    esac
    case $_k_recorded in
        *"<$1>"*) ;;
        *) _k_recorded="$_k_recorded<$1>" && command printf '%s\n' "$1" >>"$_k_failures_file" ;;
    esac
    return "$2"
}

# Takes RULE LINE NAME STATUS, and remembers this try of a command in a retry loop. Returns STATUS.
_k_tried() {
    _k_last_try="$1 $2 '$3' $4"
    return "$4"
}

# Records the last try, after a retry loop has ended. Returns $1.
_k_check_last_try() {
    [ -z "$_k_last_try" ] || eval "_k_ran $_k_last_try" || :
    _k_last_try=
    return "$1"
}

# Takes RULE LINE NAME, in the subshell of one command of a pipeline, and records that command's failure. It
# uses a trap, which runs even when `set -e` ends the subshell.
_k_piped() {
    # shellcheck disable=SC2064 # The arguments are gone by then.
    trap "{ _k_piped_ran $1 $2 '$3' \$? || :; } 2>/dev/null" EXIT
    # The script waits only for this subshell, so the subshell must outlive a command that saves after
    # SIGTERM.
    trap 'trap - EXIT; exit' TERM
    # shellcheck disable=SC3047 # Without this subshell, bash would not run that trap here.
    [ -z "${BASH_VERSION-}" ] || trap - ERR
    case $1 in *,kill) _k_read_own_pid && : >>"$_k_failures_file.subshell-$_k_own_pid" ;; esac
}

_k_piped_ran() {
    # Python and others ignore SIGPIPE, and exit with 1 or 120 when a write fails.
    case $1:$4 in *,head*:1 | *,head*:120) (trap '' PIPE && command printf '\n') || return 0 ;; esac
    _k_ran "$@"
}

# Sets _k_own_pid. A subshell cannot wait for its parent's jobs, and $$ does not tell the two apart.
_k_read_own_pid() {
    IFS=' ' read -r _k_own_pid _k_rest 2>/dev/null </proc/self/stat || _k_own_pid=0
}

# Takes RULE LINE NAME, and remembers them for the background job that has just started.
_k_started() {
    _k_read_own_pid
    eval "_k_job_$!=\"$_k_own_pid $1 $2 '$3'\""
    _k_jobs="$_k_jobs$! "
}

# Sets _k_job to the description of this shell's job $1. Fails if there is none.
_k_find_job() {
    case $1 in '' | *[!0-9]*) return 1 ;; esac
    _k_read_own_pid
    eval "_k_job=\${_k_job_$1-}"
    [ "${_k_job%% *}" = "$_k_own_pid" ] && _k_job=${_k_job#* }
}

# Waits for the process $1, and sets _k_status. $2 is `tested` or `untested`. Fails if a trap ended the wait.
_k_wait_for() {
    _k_status=0
    wait "$1" || _k_status=$?
    ! { [ "$_k_status" -gt 128 ] && kill -0 "$1" 2>/dev/null; } || return 1
    _k_find_job "$1" || return 0
    unset "_k_job_$1"
    case $2$_k_handled_statuses in
        tested* | *"<$_k_status>"*) ;;
        *) eval "_k_ran $_k_job $_k_status" || : ;;
    esac
}

# Records the failures of background jobs. $1 is `all` to wait for every job, or `ended` to skip running jobs.
_k_check_jobs() {
    _k_remaining=$_k_jobs
    while [ -n "$_k_remaining" ]; do
        _k_pid=${_k_remaining%% *} _k_remaining=${_k_remaining#* }
        if _k_find_job "$_k_pid" && { [ "$1" = all ] || ! kill -0 "$_k_pid"; }; then
            _k_wait_for "$_k_pid" untested || return
        fi
    done
}

# Replaces `wait`, which returns only one job's status. Takes `tested` or `untested`, RULE LINE NAME, and then
# the arguments of `wait`.
_k_wait() {
    # The script's traps run during the wait and need standard error, so turn `set -x` off instead of hiding
    # it.
    { _k_options=$- && set +x; } 2>/dev/null
    _k_wait_mode=$1 _k_wait_command="$2 $3 '$4'" _k_status=0
    shift 4
    case ${1-} in
        '') if _k_check_jobs all; then wait && _k_status=0 _k_jobs= || _k_status=$?; fi ;;
        -* | %*)
            wait "$@" || _k_status=$?
            [ "$_k_wait_mode" = tested ] || [ "$_k_status" = 127 ] || eval "_k_ran $_k_wait_command $_k_status" || :
            # It is unknown which job ended. A later wait for it returns this status or 127, which must not
            # count again.
            _k_handled_statuses="$_k_handled_statuses<$_k_status><127>"
            ;;
        *)
            while [ $# -gt 1 ] && _k_wait_for "$1" untested; do shift; done
            [ $# -gt 1 ] || _k_wait_for "$1" "$_k_wait_mode" || :
            ;;
    esac
    {
        case $_k_options in *x*) set -x ;; esac
        return "$_k_status"
    } 2>/dev/null
}

# Replaces `kill`. A job that the script itself has killed is not a failure, whatever its exit code.
_k_kill() {
    {
        _k_children=
        for _k_pid; do
            case $_k_pid in %*) _k_pid=$(jobs -p "$_k_pid") || : ;; esac
            # The signal is meant for the command inside the subshell where _k_piped ran.
            [ ! -e "$_k_failures_file.subshell-$_k_pid" ] || _k_children="$_k_children $(cat "/proc/$_k_pid/task/$_k_pid/children")" || :
        done
    } 2>/dev/null
    eval "kill \"\$@\" $_k_children" || return
    {
        for _k_pid; do
            [ "$1" = -0 ] || ! _k_find_job "$_k_pid" || unset "_k_job_$_k_pid"
        done
    } 2>/dev/null
}

# Checks the jobs that have ended, as the script exits. Returns the status of the command before it.
_k_finish() {
    set -- $?
    _k_check_jobs ended || :
    return "$1"
}
