#!/bin/sh
# Restores the checkpoint folder from the bucket, and saves it periodically and when the pod is stopped.
# A round is one try by all ranks to save. Any function that fails to save leaves the reason in `cause`.
# This runs in the helper image's BusyBox. $1 is the function to call.

# shellcheck source=rclone.sh
. "${0%/*}/rclone.sh"
# shellcheck source=folder.sh
. "${0%/*}/folder.sh"
# shellcheck source=saves.sh
. "${0%/*}/saves.sh"
# shellcheck source=runs.sh
. "${0%/*}/runs.sh"

folder=$home/checkpoint
work=$state/checkpoint
bucket_dir=$_KONDUKTOR_CHECKPOINTS/konduktor
size=$_KONDUKTOR_GANG_SIZE
rank=$_KONDUKTOR_RANK
period=$_KONDUKTOR_CHECKPOINT_SECONDS
# The folder must stay unchanged for this long, since a trainer may pause between the files of one checkpoint.
quiet_seconds=$(awk -v period="$period" 'BEGIN { print (period > 40 ? 10 : period < 2 ? 0.5 : period / 4) }')
# An incomplete round is tried again after this long.
retry_seconds=$((period < 15 ? period : 15))
# The pods of a work queue are independent, so each has its own checkpoints.
if [ "$size" = 1 ] && [ "$rank" != 0 ]; then
    bucket_dir=$bucket_dir-$rank rank=0
fi

# Sets `now` to the uptime, in hundredths of a second.
read_uptime() {
    read -r now _ </proc/uptime
    now=$((${now%.*} * 100 + 1${now#*.} - 100))
}

# Sets `round` to the name of the round at $1 seconds after the barrier.
set_round_name() {
    read -r resumes nonce started_at <"$work/run"
    round=$(printf '%06d-%010d-%s' "$resumes" "$1" "$nonce")
}

# Downloads the latest checkpoint. All ranks come here straight from the barrier, so they agree on the start time.
restore() {
    read_uptime
    mkdir -p "$work" && cd "$work" && touch peer_files saved writers || return
    echo none | tee failed_upload >saved.data
    [ -e "$state/rank_list" ] && read -r nonce _ <"$state/rank_list" || nonce=$_KONDUKTOR_POD
    nonce=${nonce%%-*}
    if [ "$rank" = 0 ]; then begin_run; else join_run; fi ||
        { log "cannot list or write the checkpoints in $bucket_dir"; return 1; }
    ! is_replaced || return
    if [ -n "$restorable" ]; then
        restore_round || { log "cannot restore the checkpoint from $bucket_dir"; return 1; }
        log_resume
    elif [ "$rank" = 0 ]; then
        log "there is no checkpoint yet in $_KONDUKTOR_CHECKPOINTS"
    fi
    echo "$resumes $nonce $now" >run
}

log_resume() {
    read -r _ ranks _ _ code envs time <<END
$(restorable_markers)
END
    log "resuming from the checkpoint of $(date -u -d "@$time" '+%Y-%m-%d %H:%M:%S UTC') in $_KONDUKTOR_CHECKPOINTS"
    changed=
    [ "$code" = "${_KONDUKTOR_RECIPE%_*}" ] || changed="the code"
    [ "$envs" = "${_KONDUKTOR_RECIPE#*_}" ] || changed="${changed:+$changed and }envs"
    [ "$ranks" = "$size" ] || changed="${changed:+$changed and }num_nodes"
    [ -z "$changed" ] || log "warning: $changed changed since that checkpoint. To start afresh, set job_config.resume: false"
}

# Succeeds if there is a complete round at or after $1 seconds.
is_period_saved() {
    set_round_name "$1"
    [ -n "$last_complete" ] && [ "$(printf '%s\n' "$round" "$last_complete" | sort | head -n 1)" = "$round" ]
}

# The saver's parent is the entrypoint.
stop_if_replaced() {
    ! is_replaced || { kill -TERM "$PPID"; exit; }
}

try_round() {
    stays_quiet "$work/listed" || return
    cause="the bucket could not be listed"
    read_rounds || return
    stop_if_replaced
    is_period_saved "$period_start" && return
    set_round_name "$round_at"
    # Check the folder again, so that the ranks' quiet periods overlap.
    is_unchanged "$work/listed" && save "$round" "$work/listed" && read_rounds || return
    stop_if_replaced
    cause="another rank's folder was still changing, or its upload has not finished"
    is_period_saved "$period_start"
}

# Sets `round_at` to the time of the first round at or after $1 seconds, and `period_start` to the start of
# its period. All ranks compute the same times. $2 is the time since the last complete round. As it grows,
# rounds are spaced further apart, because every try leaves markers in the bucket.
schedule_round() {
    gap=$retry_seconds
    while [ $((gap * 40)) -lt $(($2 - period)) ] && [ $((gap * 2)) -le "$period" ]; do
        gap=$((gap * 2))
    done
    period_start=$(($1 / period * period))
    round_at=$((period_start + ($1 - period_start + gap - 1) / gap * gap))
    [ "$round_at" -lt $((period_start + period)) ] ||
        round_at=$((period_start + period)) period_start=$round_at
}

save_periodically() {
    set_round_name 0
    next=$period logged_names='' warned_after=0 last_saved_at=0
    read_rounds && logged_names=$(restorable_markers | cut -d ' ' -f 3)
    while read_uptime; do
        round_at=$(((now - started_at + 99) / 100))
        schedule_round $((round_at > next ? round_at : next)) $((round_at - last_saved_at))
        sleep "$(awk -v left=$((started_at + round_at * 100 - now)) 'BEGIN { printf "%.2f", left / 100 }')"
        next=$((round_at + 1))
        # A rank that finishes before the others sees the round as complete only at its next try.
        try_round && next=$((period_start + period))
        if [ "$last_complete" != "$pruned" ]; then
            last_saved_at=$round_at warned_after=0 pruned=$last_complete
            log_save
            [ "$rank" != 0 ] || prune
        elif [ $((round_at - last_saved_at)) -ge $((2 * warned_after + 2 * period + 10)) ]; then
            warned_after=$((round_at - last_saved_at))
            log "warning: no checkpoint has been saved for $warned_after s: $cause"
        fi
    done
}

log_save() {
    names=$(restorable_markers | cut -d ' ' -f 3)
    [ "$rank" != 0 ] || [ "$names" = "$logged_names" ] || log "saved a checkpoint"
    logged_names=$names
}

# Waits briefly for the folder to stop changing, before the trainer gets SIGTERM. A trainer interrupted in a
# save would leave half a checkpoint, which would look complete because it never changes again.
wait_until_quiet() {
    read_uptime
    # Wait for a fifth of the grace period, and 30 s at most. The trainer needs the rest for its own save.
    max_wait=$((_KONDUKTOR_GRACE_SECONDS < 150 ? _KONDUKTOR_GRACE_SECONDS * 20 : 3000))
    deadline=$((now + max_wait))
    quiet_seconds=$(awk -v quiet="$quiet_seconds" -v half=$((max_wait / 2)) \
        'BEGIN { print (quiet < half / 100 ? quiet : half / 100) }')
    until has_been_quiet "$work/last" || stays_quiet "$work/last"; do
        read_uptime
        [ "$now" -lt "$deadline" ] || { echo "$cause when the stop came" >"$work/still_changing" && return; }
    done
}

# Does the same check without waiting, when `run` has exited by itself.
check_quiet_at_exit() {
    has_been_quiet "$work/last" || echo "$folder changed just before run ended" >"$work/still_changing"
}

# Looks for interrupted writes while the trainer handles SIGTERM.
watch_writers() {
    while detect_interrupted_write; do
        sleep 0.1
    done
}

# Saves the folder after the trainer has exited, unless it may be incomplete. $1 is run's exit code, or
# "killed".
final_save() {
    detect_interrupted_write
    own_entries "$work/last" >"$work/before" 2>/dev/null
    if [ -e "$work/still_changing" ]; then
        read -r cause <"$work/still_changing"
    elif is_unchanged "$work/last"; then
        cause=
    elif [ "$1" = killed ]; then
        cause="run was killed after it had changed $folder"
    elif [ "$1" != 0 ] && [ -e "$work/half_written" ]; then
        cause="a process ended while it was writing $(cat "$work/half_written")"
    elif [ "$1" != 0 ] && [ "$1" != 143 ]; then
        cause="run ended with exit code $1 after it had changed $folder. If that is torchrun's, start it without exec"
    else
        cause=
    fi
    if [ -z "$cause" ] && list_folder >"$work/last" && save_final_round; then
        [ ! -s "$work/own" ] || log "saved this rank's checkpoint folder at the stop$unchanged"
    else
        log "the checkpoint folder is not saved at the stop, so the last complete checkpoint is kept: $cause"
    fi
}

# Shards written before and after SIGTERM are from different training steps, and must not be mixed. So each
# kind has its own reserved round, which sorts after all others. A rank with no files marks both rounds.
save_final_round() {
    unchanged=
    if own_entries "$work/last" | cmp -s - "$work/before"; then
        unchanged=". It has not changed since the stop came"
        set_round_name 9999999998
        save "$round" "$work/last" || return
        [ ! -s "$work/own" ] || return 0
    fi
    set_round_name 9999999999
    save "$round" "$work/last"
}

# Only a restore waits out an outage. A periodic save is tried again later, and the final save has no time.
[ "$1" = restore ] || retry_outages=
"$@"
