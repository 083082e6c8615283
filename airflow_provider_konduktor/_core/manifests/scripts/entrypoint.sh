#!/bin/sh
# PID 1 of the task's container. It fetches the files, runs `setup`, waits at the barrier, runs `run`, uploads
# the outputs and writes the termination message. docs/development/pod-contract.md has the details.
# It runs in the user's image, so it is POSIX sh, and a simple job needs no other program.
# Its names start with _k_, because assigning to any other name could change a variable of the user's.

_k_home=${0%/job/*}
_k_tools=$_k_home/state/tools
_k_state=$_k_home/state
_k_shell=$(command -v bash) || _k_shell=/bin/sh
_k_step=start
_k_child_pid=
_k_barrier_pid=
_k_exit_code=
_k_first_event=
_k_passed_barrier=
_k_stop_deadline=

# On the first exit code the JobSet restarts without counting against maxRestarts. On the second it fails.
_k_restart_code=213
_k_give_up_code=214

# shellcheck source=processes.sh
. "$_k_home/job/processes.sh"
# shellcheck source=attempt.sh
. "$_k_home/job/attempt.sh"
# shellcheck source=report.sh
. "$_k_home/job/report.sh"
# shellcheck source=extras.sh
. "$_k_home/job/extras.sh"
# shellcheck source=unsaved.sh
. "$_k_home/job/unsaved.sh"
# shellcheck source=variables.sh
. "$_k_home/job/variables.sh"
# shellcheck source=machine.sh
. "$_k_home/job/machine.sh"
# shellcheck source=progress.sh
. "$_k_home/job/progress.sh"
# shellcheck source=failed.sh
. "$_k_home/job/failed.sh"

# With two streams, the container runtime could reorder a traceback and the lines before it.
exec 2>&1

_k_log() {
    printf 'konduktor: %s\n' "$*"
}

# Runs a command from the helper image's BusyBox if the pod has that, and otherwise from the user's image.
_k_tool() (
    PATH=$_k_tools:$PATH:/usr/bin:/bin
    exec "$@"
)

_k_in_gang() {
    [ "$_KONDUKTOR_GANG_SIZE" -gt 1 ]
}

# Runs a command in the background and waits for it, because a shell delays traps during a foreground command.
_k_await() {
    "$@" &
    _k_child_pid=$!
    wait "$_k_child_pid"
    set -- $?
    _k_child_pid=
    return "$1"
}

# shellcheck disable=SC2329 # Called through _k_await.
_k_exec_user_script() {
    [ -z "$_k_output" ] || exec >"$_k_output" 2>&1
    [ "$1" != setup ] || _k_export_for_setup
    # Prefer the copy of the script that records which commands fail.
    [ ! -e "$_k_home/job/$1.checked.sh" ] || set -- "$1.checked"
    set -- "$_k_shell" "$_k_home/job/$1.sh"
    [ "$_k_shell" = /bin/sh ] || export _KONDUKTOR_BASH_ENV="$BASH_ENV" BASH_ENV="$_k_home/job/startup.sh"
    # A shell starts a background command with INT and QUIT ignored, and most shells cannot undo that.
    if /usr/bin/env --default-signal=INT,QUIT /bin/sh -c : 2>/dev/null; then
        exec /usr/bin/env --default-signal=INT,QUIT "$@"
    fi
    exec "$@"
}

# Runs `setup` or `run`, and logs the failures that it recorded. Returns the script's exit code or, if that is
# 0, the code of its first fatal failure.
_k_run_user_script() {
    : >"$_k_state/failures"
    _k_start_tee "$1"
    _k_await _k_exec_user_script "$1"
    set -- "$1" $?
    _k_drain_tee
    _k_seen=
    while read -r _k_severity _k_line _k_status _k_name; do
        _k_in_list "$_k_line:$_k_status:$_k_name" "$_k_seen" && continue
        _k_seen="$_k_seen $_k_line:$_k_status:$_k_name"
        _k_message="line $_k_line of $1: $_k_name ended with exit code $_k_status"
        case $_k_severity:$2 in
            fatal:0)
                _k_log "$_k_message, which fails the job. If it may fail, write \"|| true\" after it"
                set -- "$1" "$_k_status"
                ;;
            fatal:*) _k_log "$_k_message" ;;
            *) _k_log "$_k_message, and the script went on" ;;
        esac
    done <"$_k_state/failures"
    return "$2"
}

# Sets _k_stop_deadline to the end of the grace period, unless that has begun before.
_k_start_grace_period() {
    _k_read_uptime
    _k_stop_deadline=${_k_stop_deadline:-$((_k_now + _KONDUKTOR_GRACE_SECONDS))}
}

# Handles SIGTERM or a peer's stop: ends the user's processes, saves the checkpoint and exits. A job's rank
# never exits 0 here, because Kubernetes would count its unfinished work as Completed.
_k_handle_stop() {
    trap '' TERM USR2
    _k_start_grace_period
    _k_deadline=$_k_stop_deadline
    _k_overdue="still running $_KONDUKTOR_GRACE_SECONDS s after SIGTERM (job_config.grace_seconds), so it is killed"
    _k_write_report stopped
    [ -z "$_k_checkpointing" ] || : >"$_k_state/checkpoint/stopped"
    if [ -e "$_k_state/peer_silent" ]; then
        _k_shorten_grace_period
    # Report to rank 0 first. It stops all ranks at once, and any that crash count that as a disruption.
    elif _k_in_gang && { [ "$_KONDUKTOR_RANK" = 0 ] || [ "$_k_passed_barrier$_k_exit_code" = yes ]; }; then
        (_k_exec_script barrier report_event stopped)
        [ "$_KONDUKTOR_RANK" != 0 ] || read -r _k_first_event <"$_k_state/reported_event"
    fi
    _k_save_during_stop
    _k_terminate_processes "$_k_overdue"
    if [ -n "$_k_child_pid" ] && [ -z "$_k_exit_code" ]; then
        wait "$_k_child_pid"
        _k_exit_code=$?
    fi
    if [ "$_k_step" = barrier ] && [ "$_KONDUKTOR_RANK" != 0 ]; then
        (_k_exec_script barrier report_event stopped)
    fi
    _k_write_report stopped
    _k_save_attempt
    _k_write_report stopped
    [ -z "$_KONDUKTOR_SERVES" ] || exit 0
    exit "$_k_restart_code"
}

# Writes the termination message and exits with $1. A user's code that equals a reserved code becomes 1.
_k_exit() {
    trap '' TERM USR2
    _k_exit_code=$1
    _k_write_report ended
    case $1 in
        "$_k_restart_code" | "$_k_give_up_code" | "$_KONDUKTOR_REBOOT_CODE") exit 1 ;;
        *) exit "$1" ;;
    esac
}

_k_run_barrier() {
    _k_step=barrier
    if [ "$_KONDUKTOR_RANK" = 0 ]; then
        _k_await _k_exec_script barrier wait_for_peers
    else
        _k_await _k_exec_script barrier join
    fi
    case $? in
        0) read -r _ _k_addresses <"$_k_state/rank_list" && _k_passed_barrier=yes ;;
        3) _k_handle_stop ;;
        *) _k_exit 1 ;;
    esac
    if [ "$_KONDUKTOR_RANK" != 0 ]; then
        _k_exec_script barrier keep_heartbeat $$ 7>&1 2>/dev/null &
        _k_barrier_pid=$!
    fi
}

_k_number_attempt
trap _k_handle_stop TERM
_k_wait_if_paused

if _k_is_past_limits; then
    _k_log "the job has been restarted $_KONDUKTOR_ATTEMPT times, which is more than it allows"
    exit "$_k_give_up_code"
fi

# shellcheck disable=SC3045 # Not POSIX, but dash, ash and bash all have these.
{
    ulimit -S -c 0
    ulimit -S -n "$(ulimit -H -n)"
} 2>/dev/null

if [ -d "$_k_tools" ] && ! "$_k_tools/sh" -c :; then
    _k_log "the helper image's BusyBox does not run in this image. Use a static build, such as busybox:1.37-musl"
    _k_exit 1
fi

if _k_in_gang && [ "$_KONDUKTOR_RANK" = 0 ]; then
    (_k_exec_script barrier prepare) || _k_exit 1
    _k_exec_script barrier serve $$ 7>&1 &
    _k_barrier_pid=$!
fi

_k_prepare_machine
if [ -n "$_KONDUKTOR_GPU_RESOURCE" ]; then
    _k_step=gpu
    _k_await _k_check_gpus || _k_exit 1
fi

_k_before_setup
_k_watch_outputs

if [ -s "$_k_home/job/setup.sh" ]; then
    _k_step=setup
    _k_write_variables
    _k_run_user_script setup || _k_handle_failure $?
fi

# This comes after setup, which may install sshd.
_k_optional_step ssh ssh start

_k_addresses=$_KONDUKTOR_ADDRESS
if _k_in_gang; then
    _k_run_barrier
fi

_k_leave_threads_to_ray
_k_export_for_run
_k_before_run
_k_step=run
_k_run_user_script run || _k_handle_failure $?
trap '' USR2
if [ -n "$_KONDUKTOR_NO_BUCKET" ] && _k_has_outputs; then
    _k_fail_as_unsaved
fi
# A server's script may end once it has started the server in the background.
while [ -n "$_KONDUKTOR_SERVES" ] && _k_find_daemon; do
    _k_await _k_tool sleep 1 || break
done
if _k_waits_for_rank_0; then
    _k_await _k_exec_script barrier wait_for_rank0 || _k_handle_stop
fi
_k_exit_code=0
_k_after_run
_k_exit 0
