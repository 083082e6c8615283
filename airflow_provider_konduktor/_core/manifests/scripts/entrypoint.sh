#!/bin/sh
# Process 1 of a rank: the files, `setup`, the barrier, `run`, the outputs, and a report of how it ended.
# It runs in the user's image, so it is POSIX sh, and its common path needs nothing else.
# Its own names start with _k_, because assigning to a name would change a user's variable of that name.

_k_home=${0%/job/*}
_k_tools=$_k_home/state/tools
_k_state=$_k_home/state
_k_shell=$(command -v bash) || _k_shell=/bin/sh
_k_step=start
_k_child=
_k_server=
_k_code=
_k_first=
_k_met=
_k_killed=

# The JobSet restarts for free on the first code, and fails for good on the second.
_k_restart=213
_k_give_up=214

# shellcheck source=processes.sh
. "$_k_home/job/processes.sh"
# shellcheck source=report.sh
. "$_k_home/job/report.sh"
# shellcheck source=extras.sh
. "$_k_home/job/extras.sh"
# shellcheck source=unsaved.sh
. "$_k_home/job/unsaved.sh"

# The runtime would otherwise be free to reorder a traceback and the lines before it.
exec 2>&1

_k_say() {
    printf 'konduktor: %s\n' "$*"
}

# The helper image's tool if the pod has one, else the image's own.
_k_tool() (
    PATH=$_k_tools:$PATH:/usr/bin:/bin
    exec "$@"
)

_k_in_gang() {
    [ "$_KONDUKTOR_GANG_SIZE" -gt 1 ]
}

# In the background, because a shell holds back its traps until a foreground command ends.
_k_await() {
    "$@" &
    _k_child=$!
    wait "$_k_child"
    set -- $?
    _k_child=
    return "$1"
}

# shellcheck disable=SC2329 # Called through _k_await.
_k_user_script() {
    # That copy also records the commands that fail.
    [ ! -e "$_k_home/job/$1.checked.sh" ] || set -- "$1.checked"
    set -- "$_k_shell" "$_k_home/job/$1.sh"
    # A shell starts a background command with INT and QUIT ignored, and most cannot undo that.
    if /usr/bin/env --default-signal=INT,QUIT /bin/sh -c : 2>/dev/null; then
        exec /usr/bin/env --default-signal=INT,QUIT "$@"
    fi
    exec "$@"
}

# Runs `setup` or `run`. Returns its exit code, or if that is 0, that of the first fatal failure in it.
_k_run_user_script() {
    : >"$_k_state/failures"
    _k_await _k_user_script "$1"
    set -- "$1" $?
    _k_seen=
    while read -r _k_effect _k_line _k_status _k_name; do
        _k_among "$_k_line:$_k_status:$_k_name" "$_k_seen" && continue
        _k_seen="$_k_seen $_k_line:$_k_status:$_k_name"
        _k_what="line $_k_line of $1: $_k_name ended with exit code $_k_status"
        case $_k_effect:$2 in
            fatal:0)
                _k_say "$_k_what, which fails the job. If it may fail, write \"|| true\" after it"
                set -- "$1" "$_k_status"
                ;;
            fatal:*) _k_say "$_k_what" ;;
            *) _k_say "$_k_what, and the script went on" ;;
        esac
    done <"$_k_state/failures"
    return "$2"
}

# Kubernetes would call a rank that saved and left politely Completed, so a stopped rank never exits 0.
_k_stop() {
    trap '' TERM USR2
    _k_tick
    _k_deadline=$((_k_now + _KONDUKTOR_GRACE_SECONDS))
    _k_write_report stopped
    # Rank 0 hears first, so that peers which die of this rank's absence know why.
    if _k_in_gang && { [ "$_KONDUKTOR_RANK" = 0 ] || [ "$_k_met$_k_code" = yes ]; }; then
        (_k_script barrier tell stopped)
        [ "$_KONDUKTOR_RANK" != 0 ] || read -r _k_first <"$_k_state/heard"
    fi
    _k_before_sigterm
    _k_end_processes "still running $_KONDUKTOR_GRACE_SECONDS s after SIGTERM (job_config.grace_seconds), so it is killed"
    if [ -n "$_k_child" ] && [ -z "$_k_code" ]; then
        wait "$_k_child"
        _k_code=$?
    fi
    if [ "$_k_step" = barrier ] && [ "$_KONDUKTOR_RANK" != 0 ]; then
        (_k_script barrier tell stopped)
    fi
    _k_write_report stopped
    _k_save_at_stop
    [ -z "$_KONDUKTOR_SERVES" ] || exit 0
    exit "$_k_restart"
}

_k_end() {
    trap '' TERM USR2
    _k_code=$1
    _k_write_report ended
    case $1 in
        "$_k_restart" | "$_k_give_up") exit 1 ;;
        *) exit "$1" ;;
    esac
}

# One rank's end brings down the others. Only the first of them may decide what happens to the job.
_k_yield_to_first() {
    _k_await _k_script barrier tell failed
    [ ! -e "$_k_state/heard" ] || read -r _k_first <"$_k_state/heard"
    case $_k_first in
        "failed $_KONDUKTOR_RANK") ;;
        stopped*)
            _k_say "run failed after rank ${_k_first#* } was told to stop, so this is a disruption"
            [ -z "$_k_saving" ] || _k_stop
            _k_write_report stopped
            exit "$_k_restart"
            ;;
        # Kubernetes acts on the first exit that it sees, and its SIGTERM cuts this wait short.
        *) _k_await "$_k_tools/sleep" 10 ;;
    esac
}

_k_meet() {
    _k_step=barrier
    if [ "$_KONDUKTOR_RANK" = 0 ]; then
        _k_await _k_script barrier gather
    else
        _k_await _k_script barrier join
    fi
    case $? in
        0) read -r _ _k_addresses <"$_k_state/roster" && _k_met=yes ;;
        3) _k_stop ;;
        *) _k_end 1 ;;
    esac
}

_k_export_for_setup() {
    _k_hosts=$_KONDUKTOR_ADDRESS
    # Addresses are known only after the barrier, so setup gets the ranks' host names.
    if _k_in_gang; then
        _k_hosts=$(
            _k_index=0
            while [ "$_k_index" -lt "$_KONDUKTOR_GANG_SIZE" ]; do
                printf '%s-workers-0-%s.%s\n' "$_KONDUKTOR_JOB" "$_k_index" "$_KONDUKTOR_JOB"
                _k_index=$((_k_index + 1))
            done
        )
    fi
    export SKYPILOT_SETUP_NODE_IPS="${SKYPILOT_SETUP_NODE_IPS:-$_k_hosts}"
}

# The manifest leaves these empty unless the task sets them.
_k_export_for_run() {
    _k_is_host=false
    if [ "$_KONDUKTOR_RANK" = 0 ] || ! _k_in_gang; then
        _k_is_host=true
    fi
    export MASTER_ADDR="${MASTER_ADDR:-${_k_addresses%%,*}}"
    export PET_MASTER_ADDR="${PET_MASTER_ADDR:-$MASTER_ADDR}"
    export PET_MASTER_PORT="${PET_MASTER_PORT:-$MASTER_PORT}"
    export NODE_HOST_IPS="${NODE_HOST_IPS:-$_k_addresses}"
    export RDZV_CONF="${RDZV_CONF:-is_host=$_k_is_host}"
    # shellcheck disable=SC2086 # Split at the commas.
    export SKYPILOT_NODE_IPS="${SKYPILOT_NODE_IPS:-$(IFS=, && set -f && printf '%s\n' $_k_addresses)}"
}

trap _k_stop TERM

if [ "$_KONDUKTOR_ATTEMPT" -gt "$_KONDUKTOR_LAST_ATTEMPT" ]; then
    _k_say "the job has been restarted $_KONDUKTOR_ATTEMPT times, which is more than it allows"
    exit "$_k_give_up"
fi

# shellcheck disable=SC3045 # Not POSIX, but dash, ash and bash all have these.
{
    ulimit -S -c 0
    ulimit -S -n "$(ulimit -H -n)"
} 2>/dev/null

if [ -d "$_k_tools" ] && ! "$_k_tools/sh" -c :; then
    _k_say "the helper image's BusyBox does not run in this image. Use a static build, such as busybox:1.37-musl"
    _k_end 1
fi

if _k_in_gang && [ "$_KONDUKTOR_RANK" = 0 ]; then
    (_k_script barrier prepare) || _k_end 1
    _k_script barrier serve $$ &
    _k_server=$!
fi

_k_before_setup
_k_watch_outputs

if [ -s "$_k_home/job/setup.sh" ]; then
    _k_step=setup
    _k_export_for_setup
    _k_run_user_script setup || _k_end $?
fi

# After setup, which may install it.
_k_extra ssh ssh start

_k_addresses=$_KONDUKTOR_ADDRESS
if _k_in_gang; then
    _k_meet
fi

_k_export_for_run
_k_before_run
_k_step=run
_k_run_user_script run
_k_ending=$?
trap '' USR2
if [ "$_k_ending" = 0 ] && [ -n "$_KONDUKTOR_NO_BUCKET" ] && _k_has_outputs; then
    _k_fail_as_unsaved
fi
if [ "$_k_ending" = 0 ] && _k_waits_for_rank_0; then
    _k_await _k_script barrier outlast || _k_stop
fi
_k_code=$_k_ending
_k_stop_saving
if [ "$_k_code" = 0 ]; then
    _k_after_run
elif _k_in_gang; then
    _k_yield_to_first
fi
_k_end "$_k_code"
