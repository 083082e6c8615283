#!/bin/sh
# Starts the image's own sshd, and tells its ssh how to reach each rank. This runs in the helper's BusyBox.

given_umask=$(umask)
umask 077
home=${0%/job/*}
ssh=/run/konduktor/ssh
port=$_KONDUKTOR_SSH_PORT
job=$_KONDUKTOR_JOB

say() {
    printf 'konduktor: %s\n' "$*"
}

# Prints the first of these programs that the image has.
in_image() {
    for name; do
        PATH=$_KONDUKTOR_PATH:/usr/sbin:/usr/bin:/usr/local/sbin:/sbin command -v "$name" && return
    done
}

start() {
    if ! sshd=$(in_image sshd) || ! in_image ssh >/dev/null; then
        say "ssh.enable needs sshd and ssh, and this image lacks them. Install OpenSSH's server and client in" \
            "the image, or in setup"
        return 1
    fi
    mkdir -p "$ssh/real" "$home/state/bin" || return
    for name in ssh scp sftp; do
        path=$(in_image "$name") || continue
        ln -s "$path" "$ssh/real/$name" && cp "$home/job/command.sh" "$home/state/bin/$name" &&
            chmod 755 "$home/state/bin/$name" || return
    done
    for name in key key.pub host-key host-key.pub; do
        cat "$home/keys/ssh-$name" >"$ssh/$name" || return
    done
    echo "$job $(cat "$ssh/host-key.pub")" >"$ssh/known_hosts"
    describe_server >"$ssh/sshd_config"
    describe_rank self 127.0.0.1 >"$ssh/config"
    # As root, sshd does not start without one of these.
    (umask 022 && mkdir -p /run/sshd /var/empty) 2>/dev/null
    (umask "$given_umask" && exec "$sshd" -D -f "$ssh/sshd_config" -E "$ssh/log") &
    until nc 127.0.0.1 "$port" -e true 2>/dev/null; do
        [ -e "/proc/$!/exe" ] || break
        sleep 0.05
    done
    problem=$("$home/state/bin/ssh" self konduktor-is-ready 2>&1 </dev/null) && return
    say "sshd does not let the user $(id -u) log in. That user needs a shell in /etc/passwd, and an account" \
        "that is not locked. $problem $(tail -n 5 "$ssh/log")"
    return 1
}

describe_server() {
    cat <<END
Port $port
HostKey $ssh/host-key
AuthorizedKeysFile $ssh/key.pub
AuthenticationMethods publickey
PermitRootLogin prohibit-password
StrictModes no
PidFile none
MaxStartups 1024
ForceCommand /bin/sh $home/job/login.sh
END
    sftp=$(in_image /usr/lib/openssh/sftp-server /usr/libexec/openssh/sftp-server /usr/lib/ssh/sftp-server \
        "${sshd%/*/*}/libexec/sftp-server") && echo "Subsystem sftp $sftp"
}

# $1 is its names, and $2 its address.
describe_rank() {
    cat <<END
Host $1 $2
    HostName $2
    Port $port
    IdentityFile $ssh/key
    IdentitiesOnly yes
    HostKeyAlias $job
    UserKnownHostsFile $ssh/known_hosts
    BatchMode yes
END
}

# $1 is the ranks' addresses, with commas. No name is looked up, since DNS may remember an old address.
introduce() {
    rank=0
    for address in $(echo "$1" | tr , ' '); do
        echo "$address slots=$_KONDUKTOR_SLOTS" >>"$ssh/hostfile"
        describe_rank "rank-$rank $job-workers-0-$rank $job-workers-0-$rank.*" "$address"
        rank=$((rank + 1))
    done >"$ssh/config"
    # A configuration that is named hides the usual ones.
    printf 'Host *\n    Include ~/.ssh/config /etc/ssh/ssh_config\n' >>"$ssh/config"
}

"$@"
