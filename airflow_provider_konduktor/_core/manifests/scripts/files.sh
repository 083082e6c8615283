#!/bin/sh
# Downloads or unpacks the workdir and the file_mounts, from the list that manifests/files.py writes.
# This runs in the helper image's BusyBox. $1 is the function to call.

# shellcheck disable=SC2123 # An init container starts this with the image's own.
PATH=${0%/*/*}/state/tools
# shellcheck source=rclone.sh
. "${0%/*}/rclone.sh"
tab=$(printf '\t')
# Each part has 16 MiB. This limits the disk space that is needed beside the unpacked files.
parts_at_once=32

# Sets `remote` to rclone's name for a source in a bucket, and `kind` to object or prefix.
resolve_source() {
    remote=$source
    error=$(print_source_kind 2>&1) && kind=$error && return
    [ ! -e "$state/unreachable" ] || return
    # A public bucket needs no credentials, and the pod may have none.
    case $source in
        s3:*) [ -z "$RCLONE_CONFIG_S3_ENV_AUTH" ] || remote=s3,env_auth=false:${source#*:} ;;
        gs:*) [ -z "$RCLONE_CONFIG_GS_ENV_AUTH" ] || remote=gs,env_auth=false,anonymous:${source#*:} ;;
    esac
    [ "$remote" != "$source" ] && kind=$(print_source_kind 2>/dev/null) && return
    log "cannot read $source, for $target: $error"
    return 1
}

print_source_kind() {
    if ! stat_json=$(rclone_quick lsjson --stat "$remote" 2>&1); then
        echo "$stat_json" | sed -n '$s/.*Failed to lsjson[^:]*: //; $s/^directory not found$/there is no such bucket/; $p'
        return 1
    fi
    case $stat_json in *'"IsDir": false'*) echo object && return ;; esac
    # rclone reports a missing path as an empty folder. Its exit code is ignored, since head may close the
    # pipe.
    if [ -z "$(rclone_quick --quiet lsf "$remote" | head -n 1)" ]; then
        [ ! -e "$state/unreachable" ] || return
        echo "there is no such object, and none under that prefix"
        case $source in *[*?]*) echo "A source cannot be a pattern" ;; esac
        return 1
    fi
    echo prefix
}

# Prints the tar of a local source.
print_archive() {
    if [ -e "$home/files/$number.tar.gz" ]; then
        gzip -dc "$home/files/$number.tar.gz"
        return
    fi
    work=$state/parts-$number
    total=$(wc -l <"$home/files/$number.parts") fetched=0
    while [ "$fetched" -lt "$total" ]; do
        sed -n "$((fetched + 1)),$((fetched + parts_at_once))p" "$home/files/$number.parts" >"$work.list"
        transfer copy --no-traverse --files-from-raw "$work.list" "$_KONDUKTOR_UPLOADS" "$work" >&2 || return
        while read -r part; do
            if ! echo "$part  $work/$part" | sha256sum -cs 2>/dev/null; then
                log "$_KONDUKTOR_UPLOADS/$part is missing or has been changed. Remove it, and launch again" >&2
                return 1
            fi
            cat "$work/$part" || return
            fetched=$((fetched + 1))
        done <"$work.list"
        rm -r "$work" "$work.list"
    done
}

# Fetches one entry of the list. A file is overwritten and not replaced, since it may be a mount point.
fetch_one() {
    case $target in \~*) target=$HOME${target#\~} ;; esac
    log_label=$target
    [ "$kind" != bucket ] || resolve_source || return
    if [ "$kind" != folder ] && [ "$kind" != prefix ] && [ -d "$target" ]; then
        log "$target is a folder already. Give a target inside it"
        return 1
    fi
    case $kind in
        folder | prefix) mkdir -p "$target" ;;
        *) mkdir -p "${target%/*}/" ;;
    esac && case $kind in
        folder) print_archive | tar -xomf - -C "$target" ;;
        file) { [ ! -f "$target" ] || [ -w "$target" ] || chmod u+w "$target"; } &&
            print_archive | tar -xOf - >"$target" && chmod "$source" "$target" ;;
        prefix) transfer copy --create-empty-src-dirs --exclude-from "$home/job/covered-$number" "$remote" "$target" ;;
        object) transfer copyto --inplace --ignore-times "$remote" "$target" ;;
        link) ln -sfn "$source" "$target" ;;
    esac && return
    log "could not fetch the files for $target, as the user $(id -u)"
    return 1
}

# Fetches all entries in parallel, except that a nested target waits for the targets around it.
fetch() {
    levels=$(cut -f 2 "$home/job/files" | sort -nu)
    for level in $levels; do
        jobs=
        while IFS=$tab read -r number depth kind source target; do
            [ "$depth" = "$level" ] || continue
            fetch_one &
            jobs="$jobs $!"
        done <"$home/job/files"
        for job in $jobs; do
            wait "$job" || return
        done
    done
}

make_mount_point() {
    mount_point=$home/places/$number
    [ "$kind" != bucket ] || resolve_source || return
    case $kind in
        file | object) [ -d "$target" ] && mismatch="a folder in the image, and its source is a file" ;;
        *) [ -f "$target" ] && mismatch="a file in the image, and its source is a folder" ;;
    esac && log "$target is $mismatch" && return 1
    case $kind in
        file | object) : >"$mount_point" ;;
        # Errors are ignored, because the task's user could not read those files in the image either.
        *) mkdir -p "$mount_point" && { [ ! -d "$target" ] || cp -a "$target/." "$mount_point" 2>/dev/null || true; } ;;
    esac
}

# Creates what is mounted at the targets of the entries with these numbers. An init container calls this.
make_places() {
    jobs=
    while IFS=$tab read -r number depth kind source target; do
        case " $* " in *" $number "*) ;; *) continue ;; esac
        make_mount_point &
        jobs="$jobs $!"
    done <"$home/job/files"
    for job in $jobs; do
        wait "$job" || return
    done
}

"$@"
