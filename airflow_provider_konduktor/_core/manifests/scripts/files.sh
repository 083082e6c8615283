#!/bin/sh
# Puts the workdir and the file_mounts in place. This runs in the helper image's BusyBox.
# manifests/files.py writes the list that it reads.

# shellcheck disable=SC2123 # An init container starts this with the image's own.
PATH=${0%/*/*}/state/tools
# shellcheck source=rclone.sh
. "${0%/*}/rclone.sh"
tab=$(printf '\t')
# Of 16 MiB each. No more than these are on the disk beside what they unpack to.
parts_at_once=32

# Sets `remote`, and makes the `kind` of a source in a bucket either object or prefix.
look_up() {
    remote=$source
    problem=$(look_at 2>&1) && kind=$problem && return
    [ ! -e "$state/unreachable" ] || return
    # A public bucket needs no credentials, and the pod may have none.
    case $source in
        s3:*) [ -z "$RCLONE_CONFIG_S3_ENV_AUTH" ] || remote=s3,env_auth=false:${source#*:} ;;
        gs:*) [ -z "$RCLONE_CONFIG_GS_ENV_AUTH" ] || remote=gs,env_auth=false,anonymous:${source#*:} ;;
    esac
    [ "$remote" != "$source" ] && kind=$(look_at 2>/dev/null) && return
    say "cannot read $source, for $target: $problem"
    return 1
}

look_at() {
    if ! about=$(ask lsjson --stat "$remote" 2>&1); then
        echo "$about" | sed -n '$s/.*Failed to lsjson[^:]*: //; $s/^directory not found$/there is no such bucket/; $p'
        return 1
    fi
    case $about in *'"IsDir": false'*) echo object && return ;; esac
    # rclone calls any missing path an empty folder. It may not live to see head end its listing.
    if [ -z "$(ask --quiet lsf "$remote" | head -n 1)" ]; then
        [ ! -e "$state/unreachable" ] || return
        echo "there is no such object, and none under that prefix"
        case $source in *[*?]*) echo "A source cannot be a pattern" ;; esac
        return 1
    fi
    echo prefix
}

# Prints the tar of a local source.
archive() {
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
                say "$_KONDUKTOR_UPLOADS/$part is missing or has been changed. Remove it, and launch again" >&2
                return 1
            fi
            cat "$work/$part" || return
            fetched=$((fetched + 1))
        done <"$work.list"
        rm -r "$work" "$work.list"
    done
}

# A file is written in place, since it may be a mount.
fetch_one() {
    case $target in \~*) target=$HOME${target#\~} ;; esac
    label=$target
    [ "$kind" != bucket ] || look_up || return
    if [ "$kind" != folder ] && [ "$kind" != prefix ] && [ -d "$target" ]; then
        say "$target is a folder already. Give a target inside it"
        return 1
    fi
    case $kind in
        folder | prefix) mkdir -p "$target" ;;
        *) mkdir -p "${target%/*}/" ;;
    esac && case $kind in
        folder) archive | tar -xomf - -C "$target" ;;
        file) { [ ! -f "$target" ] || [ -w "$target" ] || chmod u+w "$target"; } &&
            archive | tar -xOf - >"$target" && chmod "$source" "$target" ;;
        prefix) transfer copy --create-empty-src-dirs --exclude-from "$home/job/covered-$number" "$remote" "$target" ;;
        object) transfer copyto --inplace --ignore-times "$remote" "$target" ;;
        link) ln -sfn "$source" "$target" ;;
    esac && return
    say "could not fill $target, as the user $(id -u)"
    return 1
}

# All at once, except that one which lies inside another waits for it.
fetch() {
    waves=$(cut -f 2 "$home/job/files" | sort -nu)
    for wave in $waves; do
        jobs=
        while IFS=$tab read -r number depth kind source target; do
            [ "$depth" = "$wave" ] || continue
            fetch_one &
            jobs="$jobs $!"
        done <"$home/job/files"
        for job in $jobs; do
            wait "$job" || return
        done
    done
}

make_place() {
    place=$home/places/$number
    [ "$kind" != bucket ] || look_up || return
    case $kind in
        file | object) [ ! -d "$target" ] || ! say "$target is a folder in the image, and its source is a file" ;;
        *) [ ! -f "$target" ] || ! say "$target is a file in the image, and its source is a folder" ;;
    esac || return
    case $kind in
        file | object) : >"$place" ;;
        # What this user cannot read, it would not miss.
        *) mkdir -p "$place" && { [ ! -d "$target" ] || cp -a "$target/." "$place" 2>/dev/null || true; } ;;
    esac
}

# In an init container, for the entries that have these numbers.
make_places() {
    jobs=
    while IFS=$tab read -r number depth kind source target; do
        case " $* " in *" $number "*) ;; *) continue ;; esac
        make_place &
        jobs="$jobs $!"
    done <"$home/job/files"
    for job in $jobs; do
        wait "$job" || return
    done
}

"$@"
