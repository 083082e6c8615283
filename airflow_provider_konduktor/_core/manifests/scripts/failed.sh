# shellcheck shell=sh disable=SC2154 # entrypoint.sh sets the names.
# Ends a rank whose `setup` or `run` has failed by itself: it saves what the rank has, and chooses the exit code.

# _core/monitor/log_reader.py looks for this line, since the pod's status shows nothing until it exits.
_k_announce_failure() {
    _k_log "rank $_KONDUKTOR_RANK failed"
}

_k_handle_failure() {
    _k_exit_code=$1
    trap '' USR2
    _k_stop_saver
    _k_is_first=yes
    if [ -n "$_k_passed_barrier" ]; then
        _k_ask_for_first_event
    fi
    # From here on SIGTERM only limits the time for the uploads, which would otherwise have to start again.
    trap _k_start_grace_period TERM
    [ -z "$_k_is_first" ] || [ -z "$_k_checkpointing$_KONDUKTOR_HOLD_SECONDS" ] || _k_announce_failure
    if [ -n "$_k_is_first" ] && _k_falls_back; then
        _k_save_attempt
        _k_write_report ended
        exit "$_k_restart_code"
    fi
    _k_save_attempt
    if [ -n "$_k_is_first" ]; then
        _k_hold
    else
        _k_let_first_rank_exit
    fi
    _k_exit "$_k_exit_code"
}

# One rank's exit makes the others fail too, but only the first exit may decide between restart and failure.
# So a rank whose `run` failed asks rank 0 what happened first. After a disruption this does not return.
_k_ask_for_first_event() {
    _k_await _k_exec_script barrier report_event failed
    [ ! -e "$_k_state/reported_event" ] || read -r _k_first_event <"$_k_state/reported_event"
    case $_k_first_event in
        stopped*)
            _k_log "run failed after rank ${_k_first_event#* } was told to stop, so this is a disruption"
            _k_handle_stop
            ;;
        lost*) : >"$_k_state/peer_silent" ;;
        "failed $_KONDUKTOR_RANK") ;;
        *) _k_is_first= ;;
    esac
    _k_stop_if_peer_is_silent
}

_k_stop_if_peer_is_silent() {
    [ -e "$_k_state/peer_silent" ] || return 0
    _k_log "run failed after another rank's node stopped answering, so this is a disruption"
    _k_handle_stop
}

# Succeeds if the job is to start again from an earlier checkpoint. Rank 0 knows whether the job has a new one.
_k_falls_back() {
    [ -n "$_k_checkpointing" ] && [ "$_KONDUKTOR_ATTEMPT" -lt "$_KONDUKTOR_LAST_ATTEMPT" ] || return
    ! _k_in_list "$_k_exit_code" "$_KONDUKTOR_RECOVER_CODES" && (_k_exec_script checkpoint suspects_checkpoint) || return
    ! _k_in_gang || [ "$_KONDUKTOR_RANK" = 0 ] || (_k_exec_script barrier ask_about_checkpoint) || return
    _k_run_in_time checkpoint set_checkpoint_aside
}

# Kubernetes acts on the first exit that it sees, and then sends SIGTERM to the other ranks. If rank 0 has not
# answered, this rank may be the only one left.
_k_let_first_rank_exit() {
    _k_seconds=10
    [ -z "$_k_first_event" ] || _k_seconds=$((_KONDUKTOR_SETUP_SECONDS + ${_KONDUKTOR_HOLD_SECONDS:-0}))
    _k_wait_until "$_k_seconds" "$_k_state/peer_silent"
    if [ -n "$_k_stop_deadline" ]; then
        trap '' TERM
        if [ -n "$_k_first_event" ]; then _k_write_report ended; else _k_write_report stopped; fi
        exit "$_k_restart_code"
    fi
    _k_stop_if_peer_is_silent
}

_k_hold() {
    [ -n "$_KONDUKTOR_HOLD_SECONDS" ] || return 0
    _k_log "this pod is held for $_KONDUKTOR_HOLD_SECONDS s (job_config.hold_failed_seconds). To end that sooner," \
        "run \"touch $_k_state/release\" in it"
    _k_report_progress hold
    _k_wait_until "$_KONDUKTOR_HOLD_SECONDS" "$_k_state/release"
}

# Waits for $1 seconds, or until SIGTERM comes or the file $2 exists.
_k_wait_until() {
    _k_read_uptime
    set -- $((_k_now + $1)) "$2"
    while [ "$_k_now" -lt "$1" ] && [ -z "$_k_stop_deadline" ] && [ ! -e "$2" ]; do
        _k_tool sleep 0.2 || return 0
        _k_read_uptime
    done
}
