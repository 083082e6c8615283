#!/bin/sh
# shellcheck disable=SC2016 # awk expands its own names.
# Restores the checkpoint folder, and saves it periodically and when the attempt ends. A round is one try by the
# ranks to make a save. docs/development/checkpoint-protocol.md explains the protocol.
# A function that fails to save leaves the reason in `cause`.
# This runs in the helper image's BusyBox. $1 is the function to call.

# shellcheck source=rclone.sh
. "${0%/*}/rclone.sh"
folder=$home/checkpoint
work=$state/checkpoint
bucket_dir=$_KONDUKTOR_CHECKPOINTS/konduktor
rank=$_KONDUKTOR_RANK
size=$_KONDUKTOR_GANG_SIZE
period=$_KONDUKTOR_CHECKPOINT_SECONDS
peers=$(seq 1 $((size - 1)))
is_shared=$_KONDUKTOR_CHECKPOINT_SHARED
# The pods of a work queue are independent, so each has its own checkpoints.
[ "$size" != 1 ] || [ "$rank" = 0 ] || bucket_dir=$bucket_dir-$rank rank=0
# Rank 0 sees all of a shared folder, so it alone saves and restores that.
[ -z "$is_shared" ] || size=1
# These rounds sort after all others. They hold the folder when SIGTERM came, and when `run` had ended.
stop_round=9999999998
last_round=9999999999
[ ! -e "$work/run" ] || read -r resumes nonce claim started_at <"$work/run"

# shellcheck source=folder.sh
. "${0%/*}/folder.sh"
# shellcheck source=saves.sh
. "${0%/*}/saves.sh"
# shellcheck source=runs.sh
. "${0%/*}/runs.sh"
# shellcheck source=restore.sh
. "${0%/*}/restore.sh"
# shellcheck source=ranks.sh
. "${0%/*}/ranks.sh"

run_awk() {
    program=$1
    shift
    awk -f "$home/job/entries.awk" -f "$home/job/$program.awk" "$@"
}

# Sets `now` to the uptime, in hundredths of a second.
read_uptime() {
    read -r now _ </proc/uptime
    now=$((${now%.*} * 100 + 1${now#*.} - 100))
}

set_round() {
    round=$(printf '%06d-%010d-%s' "$resumes" "$1" "$nonce")
}

has_own_folder() {
    [ "$rank" = 0 ] || [ -z "$is_shared" ]
}

# Before `run`

restore() {
    mkdir -p "$work/saves" "$work/choices" "$work/grown" "$requests" && cd "$work" || return
    touch head saved peers refused parts logs opened interrupted listed
    [ -e "$state/rank_list" ] && read -r nonce _ <"$state/rank_list" || nonce=$_KONDUKTOR_POD
    nonce=${nonce%%-*}
    if ! if [ "$rank" = 0 ]; then restore_on_rank_0; else restore_on_other_rank; fi; then
        log "cannot restore the checkpoint from $bucket_dir"
        return 1
    fi
    read_uptime
    echo "$resumes $nonce $claim $now" >"$work/run"
}

restore_on_rank_0() {
    begin_run || return
    if [ -n "$unsaved_because" ]; then
        # A restore would delete files of which there is no copy.
        log "warning: the shared folder is left as it is, since it cannot be saved: $unsaved_because"
        publish_index
        return
    elif [ -n "$is_shared" ]; then
        # The other ranks start when they see the index. It must also tell the next run which files are saved.
        restore_folder "$work/index" && sed -i '/^[^#]/d' "$work/index" && cat "$work/saved" >>"$work/index" && publish_index
    else
        publish_index && restore_folder "$work/head"
    fi && log_restore
}

restore_on_other_rank() {
    join_run && { [ -n "$is_shared" ] || { restore_folder "$work/head" && log_restore; }; }
}

log_restore() {
    content=$(describe_save "$work/head")
    [ "$rank" != 0 ] || log_lost_progress
    if [ -z "$content" ]; then
        [ "$rank" != 0 ] || [ -n "$last_save" ] || log "there is no checkpoint yet in $_KONDUKTOR_CHECKPOINTS"
        return 0
    fi
    log "resuming from the checkpoint of $(date -u -d "@$(header time)" '+%Y-%m-%d %H:%M:%S UTC') in $_KONDUKTOR_CHECKPOINTS: $content"
    changed='' recipe=$(header recipe)
    [ "${recipe%_*}" = "${_KONDUKTOR_RECIPE%_*}" ] || changed="the code"
    [ "${recipe#*_}" = "${_KONDUKTOR_RECIPE#*_}" ] || changed="${changed:+$changed and }envs"
    [ "$(header ranks)" = "$size" ] || changed="${changed:+$changed and }num_nodes"
    [ -z "$changed" ] || log "warning: $changed changed since that checkpoint. To start afresh, set job_config.resume: false"
}

log_lost_progress() {
    if [ -n "$has_failed" ] && [ "$choice" != 0 ]; then
        log "warning: run failed on the last checkpoint that it restored, so that one is set aside, and the work goes back to ${content:-the beginning}"
    elif [ -n "$last_save" ] && [ -z "$content" ]; then
        log "warning: the last attempt left no checkpoint${lost_because:+, since $lost_because}. The work starts from the beginning"
    elif [ -n "$lost_because" ]; then
        log "warning: what the last attempt did after its last save is lost, since $lost_because"
    fi
}

# While `run` runs

# Runs one step of a round on this rank.
run_step() {
    cause=
    # In a shared folder, rank 0 cannot see which files are open on the other nodes.
    if ! has_own_folder; then
        [ "$1$2" != look ] && [ "$2" != quiet ] || look
        return
    fi
    case $1 in
        look) look ;;
        snapshot) take_snapshot "$2" && { is_part_saved || is_changed=yes; } ;;
        upload) upload_part ;;
        delete) [ "$rank" = 0 ] || delete_entries ;;
    esac
}

is_part_saved() {
    [ "$(grep -v '^#' "$work/part" | sort | md5sum)" = "$(grep -v '^#' "$work/saved" | sort | md5sum)" ]
}

# Deletes this rank's files in the folders that rank 0 has deleted, unless they have changed since.
delete_entries() {
    list_folder "$work/now" && entries_missing_from "$work/deleted" "$work/now" >"$work/changed" || return
    entries_missing_from "$work/deleted" "$work/changed" | sort -r -t '|' -k 8 >"$work/old"
    : >"$work/deleted"
    (
        cd "$folder" || exit
        paths_where '$2 != "dir"' <"$work/old" | xargs -0 -r rm -f
        paths_where '$2 == "dir"' <"$work/old" | xargs -0 -r rmdir
    ) 2>/dev/null
    return 0
}

# Has every rank take a snapshot. All list their folders before any takes its snapshot, so if none has changed in
# between, the snapshots are of one moment. A trainer may pause between the files of a checkpoint, so that moment
# should be a long one. For a trainer that is never quiet, it gets shorter, and at last any closed file is taken.
take_snapshots() {
    read_uptime
    patience=$((period < 2 ? 200 : period > 30 ? 3000 : period * 100))
    quiet_until=$((now + patience))
    # In hundredths of a second: twice what was last possible, but at most a quarter of the period, and 10 s.
    quiet=$((period > 40 ? 1000 : period * 25))
    [ -z "$last_quiet" ] || [ $((last_quiet * 2)) -gt "$quiet" ] || quiet=$((last_quiet * 2))
    while [ "$now" -lt $((quiet_until + patience)) ]; do
        is_changed='' last_quiet=$quiet
        if [ "$now" -ge "$quiet_until" ]; then
            on_all_ranks snapshot closed && return
            usleep 200000
        elif on_all_ranks look; then
            usleep $((quiet * 10000))
            on_all_ranks snapshot quiet && return
            quiet=$((quiet > 10 ? quiet / 2 : 5))
        else
            usleep $((patience * 200))
        fi
        read_uptime
    done
    return 1
}

# The saver's parent is the entrypoint.
stop_if_replaced() {
    cause="the bucket could not be listed"
    list_index || return
    ! is_replaced "${claim%_*}" || { kill -TERM "$PPID"; exit; }
}

try_round() {
    stop_if_replaced && take_snapshots || return
    if [ -z "$is_changed$is_unfinished" ]; then
        cause=$refusal
        [ -z "$refusal" ]
        return
    fi
    is_unfinished=yes changes=$(header changes)
    on_all_ranks upload || return
    commit_round
    case $? in
        0) is_unfinished='' refusal='' ;;
        2) is_unfinished='' refusal=$cause && return 1 ;;
        *) return 1 ;;
    esac
    stop_if_replaced || return 0
    [ "$changes" = "$(header changes)" ] || log "saved a checkpoint: $(describe_save "$work/head")"
    [ ! -s "$work/deleted" ] || on_all_ranks delete
    prune
    return 0
}

save_periodically() {
    [ "$rank" = 0 ] || follow_rank_0
    number=0 saved_at=$started_at warned_after=0 next=$((started_at + period * 100))
    while read_uptime; do
        [ "$next" -le "$now" ] || sleep "$(((next - now) / 100)).$(printf %02d $(((next - now) % 100)))"
        read_uptime
        number=$((number + 1)) next=$((now + period * 100))
        set_round "$number"
        if try_round; then
            saved_at=$now warned_after=0
            continue
        fi
        read_uptime
        next=$((now + (period < 15 ? period : 15) * 100))
        [ $(((now - saved_at) / 100)) -ge $((2 * warned_after + 2 * period + 10)) ] || continue
        warned_after=$(((now - saved_at) / 100))
        log "warning: no checkpoint has been saved for $warned_after s: $cause"
    done
}

# When the attempt ends. Each rank uploads its part alone, and the next run makes a save of the parts.

# Uploads this rank's part of the round $1, in part.awk's mode $2.
save_alone() {
    set_round "$1"
    for _ in 1 2 3; do
        take_snapshot "$2" && upload_part && return
    done
    return 1
}

# Succeeds unless a rank is lost whose files a save would need.
can_make_save() {
    has_own_folder || return
    [ -e "$state/peer_silent" ] || return 0
    [ "$rank" = 0 ] && awk -f "$home/job/entries.awk" -e 'is_state($2, entry_path()) { if ($1) other = 1; else own = 1 }
        END { exit !own || other }' "$work/head"
}

# Uploads what is complete while the trainer handles SIGTERM, in case that takes all of the grace period.
save_at_sigterm() {
    ! can_make_save || save_alone "$stop_round" closed
}

save_at_exit() {
    if ! can_make_save; then
        ! has_own_folder || log "another rank's node has stopped answering, so the last save is kept"
    elif ! save_alone "$last_round" closed; then
        log "warning: this rank's checkpoint folder is not saved, so the last save is kept: $cause"
    elif grep -q '^[0-9]*|file|' "$work/saved"; then
        log "saved this rank's checkpoint folder"
    fi
}

save_after_success() {
    has_own_folder || return 0
    save_alone "$last_round" all || { log "the checkpoint folder could not be saved: $cause"; return 1; }
    list_index && ! is_replaced "${claim%_*}" && publish_folder
}

# Succeeds if this rank knows of no new checkpoint, and `run` may have failed because of the one that it restored.
# The saver may be running, so this has files of its own.
suspects_checkpoint() {
    read_uptime
    # A trainer that has run for an hour has loaded its checkpoint.
    [ "$(header progress)" = 0 ] && [ "$(header choices)" -gt 1 ] && [ $((now - started_at)) -lt 360000 ] || return
    # After an OOM kill, a job with several entries gets more memory, and needs its newest checkpoint for that.
    [ -z "$KONDUKTOR_RESOURCES_ENTRY" ] ||
        ! grep -qs '^oom_kill [1-9]' /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control || return
    has_own_folder || return 0
    round=unsaved
    list_folder "$work/failed" && make_part all "$work/failed" "$work/failed.part" || return
    run_awk index input=head "$work/head" input=merged "$work/failed.part" >"$work/failed.index"
    [ "$(header progress "$work/failed.index")" != 1 ]
}

# Records that `run` failed on the restored checkpoint. Succeeds if the next attempt has an earlier one to try.
set_checkpoint_aside() {
    rclone touch "$bucket_dir/index/runs/${claim}_failed" || return
    if [ $(($(header choice) + 1)) -ge "$(header choices)" ]; then
        log "run has failed on every checkpoint that is kept, so they are not the cause. The newest is restored next time"
        return 1
    fi
    log "warning: run failed before it had written a new checkpoint, so the job starts again from an earlier one." \
        "That does not count towards max_restarts"
}

# A periodic save is tried again later, so it does not wait for a bucket that is down.
case $1 in save_periodically | answer_requests) retry_outages= ;; esac
"$@"
