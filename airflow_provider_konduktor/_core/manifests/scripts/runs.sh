# shellcheck shell=sh disable=SC2154,SC2016 # checkpoint.sh sets the names, and awk expands its own.
# Decides on rank 0 what a run restores, and fences the runs before it. A pod on a cut-off node may go on saving
# after its job has started again elsewhere, so each run first writes a claim, and only then reads the saves:
#
#   index/runs/JOB-JOBSET-RESUMES_NONCE          the claim. A run that sees a later one stops, and deletes nothing
#   index/runs/JOB-JOBSET-RESUMES_NONCE_failed   says that `run` failed before it had written a new checkpoint
#   index/saves/RESUMES-0000000000-NONCE         what the run restores, as the first of its own saves
#
# Only the saves of the latest run that has any count. JOB and JOBSET number the task's jobs and this job's
# JobSets, so an old pod that claims late still sorts before the run that replaced it.

run_prefix=$(printf '%06d-%06d' "$_KONDUKTOR_SEQUENCE" "$_KONDUKTOR_REPLACEMENTS")

list_index() {
    rclone lsf -R --files-only --fast-list "$bucket_dir/index" | sort >"$work/objects"
}

# Succeeds, and says so, if the last listing has a claim that sorts after all that start with $1.
is_replaced() {
    grep '^runs/' "$work/objects" | awk -v own="runs/$1" 'substr($0, 1, length(own)) > own { found = 1 } END { exit !found }' || return
    log "a later attempt of this job is running, so this one stops, and its checkpoints no longer count"
}

# Claims the checkpoints, and writes what all ranks restore to the file `index`.
begin_run() {
    list_index || return
    [ -s "$work/objects" ] || import_version_1 || return
    resumes=$(awk -F '[-_/]' '{ n = ($1 == "runs" ? $4 : $2) + 0; if (n > last) last = n } END { print last + 1 }' "$work/objects")
    claim=$run_prefix-$(printf %06d "$resumes")_$nonce
    rclone touch "$bucket_dir/index/runs/$claim" && list_index && ! is_replaced "$run_prefix" || return
    read -r last_claim last_save <<END
$(awk -F '[-_/]' '$1 == "runs" && NF == 5 { claims[++count] = substr($0, 6); nonce[count] = $5 }
    $1 == "saves" { last[$4] = substr($0, 7) }
    END { while (count && !(nonce[count] in last)) count--; if (count) print claims[count], last[nonce[count]] }' "$work/objects")
END
    has_failed=
    if [ -n "$last_save" ]; then
        fetch_save "$last_save" && cp "$work/saves/$last_save" "$work/head" && commit_last_rounds || return
        [ "$(header progress)" = 1 ] || has_failed=$(grep -Fx "runs/${last_claim}_failed" "$work/objects")
    fi
    [ -z "$is_shared" ] || [ -n "$has_failed" ] || save_shared_folder || return
    choose_save
}

# Makes saves of the parts that the last run's ranks uploaded as they ended. No rank 0 was left to do that.
commit_last_rounds() {
    lost_because="it ended before it could save"
    # The job may have another size now.
    own_size=$size size=$(header size)
    for round in $(sed -n "s|^parts/\(.*-${last_claim#*_}\)_.*|\1|p" "$work/objects" | uniq | awk -v last="$last_save" '$0 > last'); do
        commit_round
        case $? in 1) return 1 ;; 2) lost_because=$cause ;; esac
    done
    case $(header kept) in *"-$last_round-${last_claim#*_} "*) lost_because= ;; esac
    size=$own_size
}

# A shared folder outlives the pods, and may be ahead of the last save. So it is saved before it is compared.
save_shared_folder() {
    [ -n "$(ls -A "$folder")" ] && [ ! -e "$staging" ] || return 0
    cp "$work/head" "$work/saved"
    round=$(printf '%06d-0000000000-%sshared' $((resumes - 1)) "$nonce")
    take_snapshot closed || { unsaved_because=$cause; return 0; }
    upload_part || return
    lost_because=
    commit_round
    [ $? != 1 ]
}

# Writes each checkpoint that a run could restore to choices/, newest first, and counts them in `choices`.
list_choices() {
    choices=0 older=$origin
    for save in $older; do
        older=${older#*"$save"}
        fetch_save "$save" || return
        add_choice all "$older"
        [ "$choices" != 1 ] || add_choice earlier_steps "$older"
    done
    [ "$choices" = 0 ] || add_choice nothing ''
    return 0
}

add_choice() {
    run_awk choice -v take="$1" -v ranks="$size" input=save "$work/saves/$save" input=head "$work/head" >"$work/index" || return 0
    ! grep -qsFx "$(grep '^#newest|' "$work/index")" "$work/choices"/* || return 0
    echo "#older|$2" | cat - "$work/index" >"$work/choices/$choices"
    choices=$((choices + 1))
}

# Chooses what to restore. The header `choice` counts how far back that is, among `choices`. When every choice has
# failed, the checkpoints are not the cause. The job then returns to the newest, and tries no others again.
choose_save() {
    set_round 0
    last_choice=$(header choice) choice=${last_choice:-0} origin=$(header origin)
    [ "$(header job)" = "$_KONDUKTOR_SEQUENCE" ] || has_failed=
    if [ -s "$work/head" ] && [ -z "$has_failed" ] && [ "$choice" = 0 ]; then
        # The last save may have changed since a trainer last made progress, so it is a choice of its own.
        cp "$work/head" "$work/saves/$round"
        origin="$round $(echo "$origin" | sed 's/^[0-9]*-0000000000-[0-9a-f]* //')"
    fi
    list_choices || return
    if [ "$(header job)" != "$_KONDUKTOR_SEQUENCE" ]; then
        choice=0
    elif [ -n "$has_failed" ]; then
        choice=$((choice + 1))
        [ "$choice" -lt "$choices" ] || choice=0 choices=0
    elif [ "$(header progress)$(header choices)" = 00 ]; then
        choices=0
    fi
    if [ "$choice" = "${last_choice:-0}" ]; then
        older=$(header kept | cut -d ' ' -f 2-)
        run_awk choice -v take=all -v ranks="$size" input=save "$work/head" input=head "$work/head" >"$work/chosen" || return
    else
        cp "$work/choices/$choice" "$work/chosen" && older=$(header older "$work/chosen") || return
    fi
    {
        printf '#%s\n' "kept|$round $older" "origin|$origin" progress\|0 changes\|0 "size|$size" \
            "job|$_KONDUKTOR_SEQUENCE" "choice|$choice" "choices|$choices"
        grep -v -e '^#older|' -e '^#newest|' "$work/chosen"
    } >"$work/index"
}

# Waits until rank 0 has chosen what to restore, and makes that the last save.
join_run() {
    give_up_at=$(($(date +%s) + _KONDUKTOR_BUCKET_SECONDS))
    while list_index && ! is_replaced "$run_prefix"; do
        resumes=$(sed -n "s|^saves/0*\([0-9]*\)-0000000000-$nonce\$|\1|p" "$work/objects")
        if [ -n "$resumes" ]; then
            claim=$run_prefix-$(printf %06d "$resumes")_$nonce
            set_round 0
            fetch_save "$round" && cp "$work/saves/$round" "$work/head"
            return
        fi
        [ "$(date +%s)" -lt "$give_up_at" ] || return
        usleep $((200000 + size * 5000))
    done
    return 1
}

# Version 1 has no index. Each rank uploaded all its files to a folder DATA, and then wrote an empty object:
#   rounds/ROUND/RANK_RANKS_DATA_FILES_CODE_ENVS_TIME
# This writes an index for the last round that every rank has marked and that has a file.
import_version_1() {
    rclone lsf -R --files-only --fast-list "$bucket_dir/rounds" | sort >"$work/rounds" || return
    round=$(awk -F '[/_]' '!seen[$1, $2]++ { files[$1] += $5; if (++ranks[$1] == $3 && files[$1]) last = $1 }
        END { print last }' "$work/rounds")
    [ -n "$round" ] || return 0
    grep "^$round/" "$work/rounds" | cut -d / -f 2 | sort -n | tr _ ' ' >"$work/marks"
    read -r _ ranks _ _ code envs time <"$work/marks"
    printf '#%s\n' "kept|$round" "origin|$round" progress\|1 first\|0 "time|$time" "recipe|${code}_$envs" "ranks|$ranks" >"$work/index"
    while read -r owner _ data files _; do
        [ "$files" = 0 ] || import_data >>"$work/index" </dev/null || return
    done <"$work/marks"
    # The claim comes last, since it is what makes the save count. A later round may have left data behind.
    publish_index && rclone touch "$bucket_dir/index/runs/000000-000000-$(tail -n 1 "$work/rounds" | cut -d - -f 1)_${round##*-}" &&
        list_index
}

import_data() {
    rclone lsf -R --files-only --fast-list --format=sp --separator='|' "$bucket_dir/data/$data" | sort -u >"$work/stored" || return
    if [ "$(wc -l <"$work/stored")" != "$files" ]; then
        log "files are missing from $bucket_dir/data/$data. To start afresh, remove $bucket_dir" >&4
        return 1
    fi
    while IFS='|' read -r bytes path; do
        case $path in
            *.rclonelink)
                target=$(rclone cat "$bucket_dir/data/$data/$path" </dev/null | base64 -w 0) || return
                printf '%s\n' "$owner|link|777|0|$time|0|$target|${path%.rclonelink}"
                ;;
            *) printf '%s\n' "$owner|file|644|$bytes|$time|0|$data|$path" ;;
        esac
    done <"$work/stored"
}
