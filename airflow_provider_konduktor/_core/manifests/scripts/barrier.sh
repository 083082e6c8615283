#!/bin/sh
# shellcheck disable=SC3028,SC3045 # BusyBox has $RANDOM and read -t.
# The ranks meet at rank 0 and learn each other's addresses. This runs in the helper image's BusyBox.
#
# A caller sends one line: TOKEN ATTEMPT VERB RANK POD DETAIL
#   join     DETAIL is its address. It hears "wait" until "go NONCE ADDRESS,...", and says "ok".
#   stopped  DETAIL is the nonce, or "-" before "go", which withdraws the rank.
#   failed   DETAIL is the nonce. Both hear "first VERB RANK": the first such event of this run.
#   outlast  DETAIL is the nonce. It hears "stay" while rank 0 lives, with "VERB RANK" after such an event.
# Anything else hears "no". A resume keeps the attempt number, so only the nonce tells runs apart.

home=${0%/job/*}
state=$home/state
size=$_KONDUKTOR_GANG_SIZE
rank=$_KONDUKTOR_RANK
read -r token <"$home/job/token"

say() {
    printf 'konduktor: %s\n' "$*"
}

tick() {
    read -r now _ </proc/uptime
    now=${now%.*}
}

# Readers never see half a file.
put() {
    echo "$2" >"$state/.$$" && mv "$state/.$$" "$state/$1"
}

# Rank 0's side

prepare() {
    mkdir "$state/joined" "$state/released" && mkfifo "$state/gate"
}

serve() {
    export entrypoint="$1"
    exec nc -ll -p "$_KONDUKTOR_BARRIER_PORT" -e sh "$0" answer
}

answer() {
    read -r -t 10 -n 300 given attempt verb caller pod detail || return
    case $caller in '' | *[!0-9]*) verb= ;; esac
    [ "$given $attempt" = "$token $_KONDUKTOR_ATTEMPT" ] || verb=
    case $verb in
        join) admit ;;
        stopped | failed) hear ;;
        outlast) keep_company ;;
        *) false ;;
    esac 2>/dev/null || echo no
}

admit() {
    [ "$caller" -gt 0 ] && [ "$caller" -lt "$size" ] || return
    [ -e "$state/roster" ] || put "joined/$caller" "$pod $detail"
    until [ -e "$state/roster" ] || [ -e "$state/closed" ]; do
        echo wait || return
        read -r -t 10 _ <>"$state/gate"
    done
    # A rank 0 that is being replaced must not hand old addresses to a new pod.
    [ ! -e "$state/closed" ] && read -r roster <"$state/roster" || return
    read -r member _ <"$state/released/$caller.expected" && [ "$member" = "$pod" ] || return
    echo "go $roster"
    read -r -t 30 reply && [ "$reply" = ok ] && : >"$state/released/$caller.done"
}

hear() {
    if read -r nonce _ <"$state/roster" && [ "$detail" = "$nonce" ]; then
        first=$(record "$verb $caller")
        # Rank 0 most often does the saving, and would else just die of the caller's absence.
        [ "$first" != "stopped $caller" ] || [ ! -e "$home/job/checkpoint.sh" ] || kill -TERM "$entrypoint"
        echo "first $first"
    else
        read -r member _ <"$state/joined/$caller" && [ "$member" = "$pod" ] && rm "$state/joined/$caller"
        echo "first none"
    fi
}

keep_company() {
    read -r nonce _ <"$state/roster" && [ "$detail" = "$nonce" ] || return
    while echo "stay $(readlink "$state/first")"; do
        read -r -t 1 _ <>"$state/gate"
    done
}

# Prints the run's first event. Only the first link is ever made.
record() {
    ln -s "$1" "$state/first" 2>/dev/null
    readlink "$state/first"
}

# Sets `missing` to the ranks that have no file named $1RANK$2, and succeeds if there are none.
all_have() {
    still=
    for peer in $missing; do
        [ -e "$state/$1$peer$2" ] || still="$still $peer"
    done
    missing=$still
    [ -z "$missing" ]
}

name_missing() {
    # shellcheck disable=SC2086 # A list of ranks.
    set -- $missing
    case $# in
        1) echo "rank $1" ;;
        [2-8]) echo "ranks $*" ;;
        *) echo "ranks $1 $2 $3 $4 and $(($# - 4)) more" ;;
    esac
}

# Fails if a rank has withdrawn since it was counted.
draw_up_roster() {
    addresses=$_KONDUKTOR_ADDRESS
    for peer in $peers; do
        { read -r member address <"$state/joined/$peer"; } 2>/dev/null || return
        echo "$member" >"$state/released/$peer.expected"
        addresses=$addresses,$address
    done
    read -r nonce </proc/sys/kernel/random/uuid
    put roster "$nonce $addresses"
}

gather() {
    peers=$(seq 1 $((size - 1)))
    missing=$peers
    tick
    began=$now remind=60
    until all_have joined/ '' && { draw_up_roster || ! missing=$peers; }; do
        tick
        if [ $((now - began)) -ge "$_KONDUKTOR_SETUP_SECONDS" ]; then
            say "$(name_missing) did not reach the barrier in $_KONDUKTOR_SETUP_SECONDS s (job_config.setup_seconds)"
            return 1
        elif [ $((now - began)) -ge "$remind" ]; then
            say "waited $remind s for $(name_missing): still starting or in setup, or else a NetworkPolicy" \
                "blocks TCP port $_KONDUKTOR_BARRIER_PORT between this job's pods"
            remind=$((remind * 2))
        fi
        sleep 0.05
    done
    # Each byte wakes one waiting caller. Rank 0 stays until all have heard, however short its run is.
    exec 3<>"$state/gate"
    yes '' 2>/dev/null | head -n $((size * 4)) >&3
    missing=$peers began=$now
    until all_have released/ .done; do
        tick
        if [ $((now - began)) -ge 120 ]; then
            say "$(name_missing) reached the barrier and then went away"
            return 3
        fi
        sleep 0.02
    done
}

# The other ranks' side

# nc gives the socket to `talk` as its input and output.
call() {
    nc -w 2 "$1" "$_KONDUKTOR_BARRIER_PORT" -e sh "$0" talk "$2" "$3" 2>/dev/null
}

talk() {
    echo "$token $_KONDUKTOR_ATTEMPT $1 $rank $_KONDUKTOR_POD $2"
    patience=3
    [ "$1" != outlast ] || patience=30
    while read -r -t "$patience" reply detail; do
        case $reply in
            wait)
                : >"$state/reached"
                patience=30
                tick
                [ "$now" -lt "$deadline" ] || return
                ;;
            stay)
                # Only this shows that rank 0 lives. A service mesh's proxy accepts a call for a pod that has gone.
                : >"$state/connected"
                [ "${detail%% *}" != stopped ] || : >"$state/doomed"
                ;;
            no) rm -f "$state/connected" && break ;;
            go) put roster "$detail" && echo ok && return ;;
            first) put heard "$detail" && return ;;
            *) break ;;
        esac
    done
    return 1
}

join() {
    tick
    began=$now remind=60
    export deadline=$((now + _KONDUKTOR_SETUP_SECONDS))
    until call "$_KONDUKTOR_BARRIER_HOST" join "$_KONDUKTOR_ADDRESS"; do
        tick
        if [ "$now" -ge "$deadline" ]; then
            say "the other ranks were not all ready in $_KONDUKTOR_SETUP_SECONDS s (job_config.setup_seconds)"
            return 1
        elif [ $((now - began)) -ge "$remind" ] && [ ! -e "$state/reached" ]; then
            say "no answer in $remind s from rank 0 at $_KONDUKTOR_BARRIER_HOST, TCP port" \
                "$_KONDUKTOR_BARRIER_PORT. If rank 0 is running, look for a NetworkPolicy that blocks it"
            remind=$((remind * 2))
        fi
        # Spread wider in a larger job, since nc's queue of callers is short.
        usleep $((50000 + RANDOM * (5 + size / 8)))
    done
}

# Returns once rank 0 has gone, and fails if the run was stopped. One call that fails may be the network's fault.
outlast() {
    read -r nonce addresses <"$state/roster"
    misses=0
    while [ "$misses" -lt 2 ]; do
        call "${addresses%%,*}" outlast "$nonce"
        if rm "$state/connected" 2>/dev/null; then misses=0; else misses=$((misses + 1)); fi
        sleep 0.2
    done
    [ ! -e "$state/doomed" ] || ! sleep 10
}

# Tells rank 0 that this rank has stopped or failed, and leaves its answer in the file `heard`.
tell() {
    if [ "$rank" = 0 ]; then
        [ "$1" = failed ] || : >"$state/closed"
        put heard "$(record "$1 0")"
        # Those that outlast it must hear before it has gone.
        yes '' 2>/dev/null | head -n "$size" 1<>"$state/gate"
        return
    fi
    nonce=- addresses=$_KONDUKTOR_BARRIER_HOST
    [ ! -e "$state/roster" ] || read -r nonce addresses <"$state/roster"
    call "${addresses%%,*}" "$1" "$nonce" || call "${addresses%%,*}" "$1" "$nonce"
}

"$@"
