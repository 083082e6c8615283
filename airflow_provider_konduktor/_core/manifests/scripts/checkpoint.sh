#!/bin/sh
# Restores the checkpoint folder, and saves it now and then and at a stop. This runs in the helper's BusyBox.

# shellcheck source=rclone.sh
. "${0%/*}/rclone.sh"
# shellcheck source=folder.sh
. "${0%/*}/folder.sh"
# shellcheck source=saves.sh
. "${0%/*}/saves.sh"

folder=$home/checkpoint
work=$state/checkpoint
place=$_KONDUKTOR_CHECKPOINTS/konduktor
size=$_KONDUKTOR_GANG_SIZE
rank=$_KONDUKTOR_RANK
period=$_KONDUKTOR_CHECKPOINT_SECONDS
# A trainer may pause between the files of one checkpoint.
rest_seconds=$(awk -v period="$period" 'BEGIN { print (period > 40 ? 10 : period < 2 ? 0.5 : period / 4) }')
# How soon a round that did not count is tried again.
step=$((period < 15 ? period : 15))
# Each pod of a queue has a work of its own.
if [ "$size" = 1 ] && [ "$rank" != 0 ]; then
    place=$place-$rank rank=0
fi

# In hundredths of a second.
clock() {
    read -r now _ </proc/uptime
    now=$((${now%.*} * 100 + 1${now#*.} - 100))
}

# Sets `round` to the name of this run's round at $1 seconds.
name_round() {
    read -r resumes nonce began <"$work/run"
    round=$(printf '%06d-%010d-%s' "$resumes" "$1" "$nonce")
}

# All ranks come here from the barrier, so they agree on the time, and no earlier pod is still saving.
restore() {
    clock
    mkdir -p "$work" && cd "$work" && touch borrowed saved writers || return
    echo none | tee spoilt >saved.data
    if ! read_rounds; then
        say "cannot list the checkpoints in $place"
        return 1
    fi
    if [ -n "$best" ]; then
        restore_best || ! say "cannot restore the checkpoint from $place" || return
        tell_of_resuming
    elif [ "$rank" = 0 ]; then
        say "there is no checkpoint yet in $_KONDUKTOR_CHECKPOINTS"
    fi
    [ -e "$state/roster" ] && read -r nonce _ <"$state/roster" || nonce=$_KONDUKTOR_POD
    echo "$(echo "$full" | awk '{ print $0 + 1 }') ${nonce%%-*} $now" >run
}

tell_of_resuming() {
    read -r _ ranks _ _ code envs time <<END
$(best_marks)
END
    say "resuming from the checkpoint of $(date -u -d "@$time" '+%Y-%m-%d %H:%M:%S UTC') in $_KONDUKTOR_CHECKPOINTS"
    changed=
    [ "$code" = "${_KONDUKTOR_RECIPE%_*}" ] || changed="the code"
    [ "$envs" = "${_KONDUKTOR_RECIPE#*_}" ] || changed="${changed:+$changed and }envs"
    [ "$ranks" = "$size" ] || changed="${changed:+$changed and }num_nodes"
    [ -z "$changed" ] || say "warning: $changed changed since that checkpoint. To start afresh, set job_config.resume: false"
}

# Succeeds if every rank has marked a round of this period.
is_done() {
    name_round "$1"
    [ -n "$full" ] && [ "$(printf '%s\n' "$round" "$full" | sort | head -n 1)" = "$round" ]
}

take_round() {
    stays_at_rest "$work/listed" || return
    cause="the bucket could not be listed"
    read_rounds || return
    is_done "$due" && return
    name_round "$at"
    # Once more, so that the ranks' spells of rest overlap.
    is_as_listed "$work/listed" && save "$round" "$work/listed" && read_rounds || return
    cause="another rank's folder was not at rest, or its upload has not ended"
    is_done "$due"
}

# Sets `at` to the next moment for a round, from $1 seconds on, and `due` to the start of its period. Every
# rank has the same moments. They thin out over the $2 seconds in which none has counted, since each leaves marks.
choose_moment() {
    gap=$step
    while [ $((gap * 40)) -lt $(($2 - period)) ] && [ $((gap * 2)) -le "$period" ]; do
        gap=$((gap * 2))
    done
    due=$(($1 / period * period))
    at=$((due + ($1 - due + gap - 1) / gap * gap))
    [ "$at" -lt $((due + period)) ] || at=$((due + period)) due=$at
}

watch() {
    name_round 0
    next=$period said='' told=0 since=0
    read_rounds && said=$(best_marks | cut -d ' ' -f 3)
    while clock; do
        at=$(((now - began + 99) / 100))
        choose_moment $((at > next ? at : next)) $((at - since))
        sleep "$(awk -v left=$((began + at * 100 - now)) 'BEGIN { printf "%.2f", left / 100 }')"
        next=$((at + 1))
        # A rank that is quicker than the others hears only at its next look that a round is full.
        take_round && next=$((due + period))
        if [ "$full" != "$pruned" ]; then
            since=$at told=0 pruned=$full
            tell_of_saving
            [ "$rank" != 0 ] || prune
        elif [ $((at - since)) -ge $((2 * told + 2 * period + 10)) ]; then
            told=$((at - since))
            say "warning: no checkpoint has been saved for $told s: $cause"
        fi
    done
}

tell_of_saving() {
    names=$(best_marks | cut -d ' ' -f 3)
    [ "$rank" != 0 ] || [ "$names" = "$said" ] || say "saved a checkpoint"
    said=$names
}

# Before SIGTERM is passed on: a trainer that it cut off would leave half a checkpoint that never changes.
settle() {
    clock
    # The trainer needs most of its time for its own save.
    spare=$((_KONDUKTOR_GRACE_SECONDS < 150 ? _KONDUKTOR_GRACE_SECONDS * 20 : 3000))
    until=$((now + spare))
    rest_seconds=$(awk -v rest="$rest_seconds" -v half=$((spare / 2)) 'BEGIN { print (rest < half / 100 ? rest : half / 100) }')
    until has_been_at_rest "$work/last" || stays_at_rest "$work/last"; do
        clock
        [ "$now" -lt "$until" ] || { echo "$cause when the stop came" >"$work/unsettled" && return; }
    done
}

# For a run that ended by itself, before any stop.
note_end() {
    has_been_at_rest "$work/last" || echo "$folder changed just before run ended" >"$work/unsettled"
}

# While the trainer answers SIGTERM.
guard() {
    while look_for_a_cut; do
        sleep 0.1
    done
}

# Once the trainer has gone. $1 is run's exit code, or "killed".
finish() {
    look_for_a_cut
    own_entries "$work/last" >"$work/before" 2>/dev/null
    if [ -e "$work/unsettled" ]; then
        read -r cause <"$work/unsettled"
    elif is_as_listed "$work/last"; then
        cause=
    elif [ "$1" = killed ]; then
        cause="run was killed after it had changed $folder"
    elif [ "$1" != 0 ] && [ -e "$work/cut" ]; then
        cause="a process ended while it was writing $(cat "$work/cut")"
    elif [ "$1" != 0 ] && [ "$1" != 143 ]; then
        cause="run ended with exit code $1 after it had changed $folder. If that is torchrun's, start it without exec"
    else
        cause=
    fi
    if [ -z "$cause" ] && listing >"$work/last" && save_last; then
        [ ! -s "$work/own" ] || say "saved this rank's checkpoint folder at the stop$unchanged"
    else
        say "the checkpoint folder is not saved at the stop, so the last whole checkpoint stands: $cause"
    fi
}

# Shards from before the stop and shards written in answer to it are of different steps, so each kind has a
# round of its own. A rank with no files suits both.
save_last() {
    unchanged=
    if own_entries "$work/last" | cmp -s - "$work/before"; then
        unchanged=". It has not changed since the stop came"
        name_round 9999999998
        save "$round" "$work/last" || return
        [ ! -s "$work/own" ] || return 0
    fi
    name_round 9999999999
    save "$round" "$work/last"
}

# A save that fails is taken again later, and the one at a stop has no time to wait.
[ "$1" = restore ] || waits_for_the_bucket=
"$@"
