# shellcheck shell=sh disable=SC2154,SC3028,SC3045 # The caller sets the names. BusyBox has $RANDOM and read -t.
# Lets rank 0's saver run one step of a save on every rank, and wait for all of them. Each other rank's saver keeps
# a connection to the barrier's server, over which it gets `STEP ROUND MODE` and answers `STATUS CAUSE`.

requests=$state/requests

# Runs the step $1 with the mode $2 on every rank. Sets `cause` if it fails on any, and `is_changed` if any has
# something new to save.
on_all_ranks() {
    request=$((request + 1))
    for peer in $peers; do
        echo "$request $1 $round $2" >"$requests/$peer.new"
        # A handler that is not waiting just now finds the request when it next looks.
        [ ! -p "$requests/$peer.wake" ] || echo 1<>"$requests/$peer.wake"
    done
    run_step "$1" "$2"
    result=$?
    for peer in $peers; do
        await_reply
        [ "$status" != changed ] || is_changed=yes
        [ "$status" != failed ] || [ "$result" != 0 ] || result=1 cause="on rank $peer, $reason"
    done
    return "$result"
}

await_reply() {
    pause=5000
    until { read -r answered status reason <"$requests/$peer.reply"; } 2>/dev/null && [ "$answered" = "$request" ]; do
        if [ ! -e "$requests/$peer.connected" ] || [ -e "$state/silent/$peer" ]; then
            status=failed reason="the process that saves does not answer"
            return
        fi
        usleep "$pause"
        pause=$((pause < 200000 ? pause * 2 : pause))
    done
}

# Rank 0's side of one connection. barrier.sh calls it.
handle_saver() {
    read -r nonce _ <"$state/rank_list" && [ "$detail" = "$nonce" ] && mkdir -p "$requests" || return
    trap '' PIPE
    own=$requests/$caller
    [ -p "$own.wake" ] || mkfifo "$own.wake"
    exec 4<>"$own.wake"
    # A request from before this connection fails. Rank 0 may not have seen yet that the rank was not connected.
    read -r answered _ <"$own.new" && echo "$answered failed the process that saves has only just connected" >"$own.reply"
    echo $$ >"$own.connected"
    while { read -r -t 20 _ <&4; read -r handler <"$own.connected"; } && [ "$handler" = $$ ]; do
        if ! read -r request step <"$own.new" || [ "$request" = "$answered" ]; then
            echo idle || break
            continue
        fi
        [ "${step%% *}" != delete ] || sed -n "s/^$caller|/entry &/p" "$state/checkpoint/deleted"
        { echo "$step" && IFS= read -r reply; } || break
        printf '%s\n' "$request $reply" >"$own.reply"
        answered=$request
    done
    [ "$handler" != $$ ] || rm "$own.connected"
}

# The other ranks' side.
follow_rank_0() {
    read -r _ addresses <"$state/rank_list"
    while :; do
        nc -w 2 "${addresses%%,*}" "$_KONDUKTOR_BARRIER_PORT" -e sh "$0" answer_requests 2>&1 | grep -v '^nc: '
        usleep $((100000 + RANDOM * (10 + size / 8)))
    done
}

answer_requests() {
    read -r token <"$home/job/token"
    read -r run_id _ <"$state/rank_list"
    exec 5>&1 1>&2
    echo "$token $_KONDUKTOR_ATTEMPT saver $_KONDUKTOR_RANK $_KONDUKTOR_POD $run_id" >&5
    : >"$work/deleted"
    while IFS= read -r -t 60 line; do
        case $line in
            idle) ;;
            entry\ *) printf '%s\n' "${line#entry }" >>"$work/deleted" ;;
            look\ * | snapshot\ * | upload\ * | delete\ *)
                # shellcheck disable=SC2086 # STEP ROUND MODE
                set -- $line
                round=$2 is_changed='' status=same
                run_step "$1" "$3" </dev/null || status=failed
                [ "$status$is_changed" != sameyes ] || status=changed
                printf '%s\n' "$status $cause" | head -n 1 >&5
                ;;
            *) return ;;
        esac
    done
}
