#!/bin/sh
# Copies the files of the task's Secrets to a memory volume, where only the task's user can read them.
# This runs in the helper image's BusyBox.
set -e
umask 077
home=${0%/job/*}
private=/run/konduktor

for secret in "$home"/default-secrets/*; do
    [ -d "$secret" ] || continue
    target=$private/expanded-default-secrets/${secret##*/}
    mkdir -p "$target"
    # The kubelet keeps the real files in ..data. The names beside it are symbolic links.
    cp -R "$secret/..data/." "$target"
    if [ -f "$target/payload.zip" ]; then
        rm "$target/payload.zip"
        unzip -qo "$secret/payload.zip" -d "$target"
    fi
    chmod -R go= "$target"
done

if [ -e "$home/git-ssh-secret/gitkey" ]; then
    mkdir -p "$private/git-ssh-secret"
    # ssh refuses a key that has CRLF line ends or no final newline.
    { tr -d '\r' <"$home/git-ssh-secret/gitkey" && echo; } >"$private/git-ssh-secret/gitkey"
    for hosts in "$home/job/known_hosts" "$home/git-ssh-secret/known_hosts" /etc/ssh/ssh_known_hosts; do
        [ ! -r "$hosts" ] || { tr -d '\r' <"$hosts" && echo; }
    done >"$private/git-ssh-secret/known_hosts"
fi
