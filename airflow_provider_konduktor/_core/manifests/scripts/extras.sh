# shellcheck shell=sh disable=SC2154 # entrypoint.sh sets the names.
# The entrypoint's steps that only some jobs have. A job has the scripts of those that it needs.

_k_saver=
_k_saving=
_k_reporter=

_k_has() {
    [ -e "$_k_home/job/$1.sh" ]
}

# Replaces the calling subshell with one of our scripts, in the helper image's BusyBox.
_k_script() {
    _k_name=$1
    shift
    PATH=$_k_tools exec "$_k_tools/sh" "$_k_home/job/$_k_name.sh" "$@"
}

# Runs the script $2, if the job has it, as the step $1. If that fails, so does the rank.
_k_extra() {
    _k_has "$2" || return 0
    _k_step=$1
    shift
    _k_report_progress "$_k_step"
    _k_await _k_script "$@" || _k_end 1
    [ -z "$_k_reporter" ] || kill "$_k_reporter"
}

# A step of ours may wait in silence, as for a bucket, and job_config.stall_seconds must not stop the job then.
_k_report_progress() {
    [ -n "$_KONDUKTOR_PROGRESS_SECONDS" ] || return 0
    while "$_k_tools/sleep" "$_KONDUKTOR_PROGRESS_SECONDS"; do
        _k_say "the $1 step is still under way"
    done &
    _k_reporter=$!
}

# A server's container restarts in the same pod, and its setup must find what it found the first time.
_k_empty_workdir() {
    [ -n "$_KONDUKTOR_SCRATCH" ] || return 0
    # A webhook may have mounted something in it.
    if [ -e "$_k_state/started" ] && ! _k_tool grep -q " $_KONDUKTOR_SCRATCH/" /proc/self/mountinfo; then
        _k_tool find "$_KONDUKTOR_SCRATCH" -mindepth 1 -type d ! -perm -700 -exec chmod u+rwx {} \;
        _k_tool find "$_KONDUKTOR_SCRATCH" -mindepth 1 -maxdepth 1 -exec rm -rf {} +
    fi
    : >"$_k_state/started"
}

_k_before_setup() {
    export _KONDUKTOR_PATH="$PATH"
    if _k_has command; then
        export PATH="$_k_state/bin:$PATH"
    fi
    if [ -e "$_k_state/rclone" ]; then
        _k_tool mkdir -p "$_k_state/bin" || _k_end 1
        _k_tool cp "$_k_home/job/command.sh" "$_k_state/bin/rclone" || _k_end 1
        _k_tool chmod 755 "$_k_state/bin/rclone" || _k_end 1
    fi
    _k_empty_workdir
    _k_extra bucket outputs prove
    if [ -n "$_KONDUKTOR_QUEUE" ]; then
        _k_extra bucket outputs join_queue
    elif [ "$_KONDUKTOR_RANK" = 0 ]; then
        _k_extra bucket outputs clear_earlier
    fi
    _k_extra files mounts check
    _k_extra files secrets
    _k_extra files files fetch
}

_k_before_run() {
    _k_extra checkpoint checkpoint restore
    _k_extra ssh ssh introduce "$_k_addresses"
    if _k_has ssh; then
        (umask 077 && export _KONDUKTOR_FOLDER="$PWD" && export -p >/run/konduktor/ssh/.variables) || _k_end 1
        _k_tool mv /run/konduktor/ssh/.variables /run/konduktor/ssh/variables || _k_end 1
    fi
    if _k_has checkpoint; then
        _k_saving=yes
        _k_start_saver watch
    fi
    if _k_has smoke; then
        trap '_k_step=smoke && _k_end 1' USR1
        _k_script smoke $$ &
    fi
}

# In a session of its own, so that one signal ends it and its rclone.
_k_start_saver() {
    PATH=$_k_tools "$_k_tools/setsid" "$_k_tools/sh" "$_k_home/job/checkpoint.sh" "$1" &
    _k_saver=$!
}

_k_stop_saver() {
    [ -n "$_k_saver" ] || return 0
    kill -s KILL -- "$_k_saver" "-$_k_saver" 2>/dev/null
    wait "$_k_saver" 2>/dev/null
    _k_saver=
}

# A trainer that has crashed may have left half a checkpoint, and that would never change again.
_k_stop_saving() {
    [ -n "$_k_saver" ] || return 0
    _k_stop_saver
    (_k_script checkpoint note_end)
}

_k_before_sigterm() {
    [ -n "$_k_saver" ] || return 0
    _k_stop_saver
    (_k_script checkpoint settle)
    _k_start_saver guard
}

# Kubernetes kills the pod 10 s after the deadline, and that would count as the job's own failure.
_k_save_at_stop() {
    [ -n "$_k_saving" ] || return 0
    _k_stop_saver
    _k_tick
    PATH=$_k_tools "$_k_tools/timeout" -s KILL $((_k_deadline + 6 > _k_now ? _k_deadline + 6 - _k_now : 1)) \
        "$_k_tools/sh" "$_k_home/job/checkpoint.sh" finish "${_k_killed:-$_k_code}" ||
        _k_say "the checkpoint's upload did not end within job_config.grace_seconds, so the one before it stands"
}

# Rank 0 may still need this rank's sshd or its share of a checkpoint, and its outputs go first.
_k_waits_for_rank_0() {
    _k_in_gang && [ "$_KONDUKTOR_RANK" != 0 ] || return
    _k_has ssh || _k_has checkpoint || { _k_has outputs && [ -n "$(_k_tool ls -A "$_k_home/output")" ]; }
}

_k_after_run() {
    # A logger that was left behind would keep a file changing, or open on a mount, for ever.
    if _k_has mounts || _k_has outputs; then
        _k_tick
        _k_deadline=$((_k_now + 5))
        _k_end_processes
    fi
    _k_extra outputs mounts flush
    [ -n "$_KONDUKTOR_DISCARD_OUTPUTS" ] || _k_extra outputs outputs upload
}
