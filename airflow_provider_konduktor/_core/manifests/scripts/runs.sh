# shellcheck shell=sh disable=SC2154 # checkpoint.sh sets the names.
# Fences the checkpoints. A pod on a cut-off node may go on saving after its job has started again elsewhere, so
# each run writes two empty objects before it restores:
#
#   rounds/runs/JOB-JOBSET-RESUMES_NONCE          claims the checkpoints. A run that sees a later claim stops
#   rounds/runs/JOB-JOBSET-RESUMES_NONCE_ROUND    names the round that the run restores, or "none"
#
# Only the round that the latest run names, and the rounds with that run's nonce, count. JOB and JOBSET number the
# task's jobs and this job's JobSets, so an old pod that claims late still sorts before the run that replaced it.

run_prefix=$(printf '%06d-%06d' "$_KONDUKTOR_SEQUENCE" "$_KONDUKTOR_REPLACEMENTS")

# Prints the markers of the rounds that count. A bucket from before runs were recorded has only such rounds.
valid_markers() {
    IFS=_ read -r _ latest_nonce restored <<END
$(grep '^runs/.*_.*_' "$work/rounds" | sort | tail -n 1)
END
    grep -v '^runs/' "$work/rounds" | awk -F / -v nonce="$latest_nonce" -v restored="$restored" '
        nonce == "" || $1 == restored || $1 ~ ("-" nonce "$")'
}

# Succeeds if the last listing has a claim that sorts after all that start with $1.
has_later_claim() {
    grep '^runs/' "$work/rounds" | awk -v own="runs/$1" 'substr($0, 1, length(own)) > own { found = 1 } END { exit !found }'
}

# Claims the checkpoints for the run with the nonce `nonce`, and names the round to restore. The round is chosen
# after the claim, so an older run either has not yet completed a later round, or sees the claim and deletes nothing.
begin_run() {
    read_rounds || return
    resumes=$(awk -F '[-_/]' '{ n = ($1 == "runs" ? $4 : $1) + 0; if (n > last) last = n } END { print last + 1 }' "$work/rounds")
    claim=$bucket_dir/rounds/runs/$run_prefix-$(printf %06d "$resumes")_$nonce
    rclone touch "$claim" && read_rounds || return
    has_later_claim "$run_prefix" || rclone touch "${claim}_${restorable:-none}"
}

# Waits until rank 0 has named the round to restore, so that all ranks restore the same one.
join_run() {
    give_up_at=$(($(date +%s) + _KONDUKTOR_BUCKET_SECONDS))
    while read_rounds; do
        resumes=$(sed -n "s|^runs/$run_prefix-0*\([0-9]*\)_${nonce}_.*|\1|p" "$work/rounds")
        if [ -n "$resumes" ] || has_later_claim "$run_prefix"; then
            return 0
        fi
        [ "$(date +%s)" -lt "$give_up_at" ] || return
        usleep $((200000 + size * 5000))
    done
    return 1
}

# Succeeds, and says so, if a later run has claimed the checkpoints.
is_replaced() {
    has_later_claim "$run_prefix${resumes:+-$(printf %06d "$resumes")}" || return
    log "a later attempt of this job is running, so this one stops, and its checkpoints no longer count"
}

# Prints a filter for each object of the earlier runs.
earlier_runs() {
    grep '^runs/' "$work/rounds" | awk -v own="runs/$run_prefix-$(printf %06d "$resumes")" '$0 < own { print "/rounds/" $0 }'
}
