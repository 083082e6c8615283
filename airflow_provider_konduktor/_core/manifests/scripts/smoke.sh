#!/bin/sh
# Sends the smoke request to the server, while the startup probe keeps traffic away from the pod.
# This runs in the helper image's BusyBox. $1 is the entrypoint's process id, which gets SIGUSR1 on a failure.

entrypoint=$1
response_file=${0%/job/*}/state/answer
status_file=${0%/job/*}/state/waiting
case $_KONDUKTOR_ADDRESS in
    *:*) server=[$_KONDUKTOR_ADDRESS]:$_KONDUKTOR_SERVES ;;
    *) server=$_KONDUKTOR_ADDRESS:$_KONDUKTOR_SERVES ;;
esac

get() {
    timeout "$_KONDUKTOR_SMOKE_SECONDS" wget -q -Y off -O "$response_file" "$@" 2>&1
}

# Writes why the path $1 is not ready, from wget's error $2, and pauses. The startup probe prints that text,
# which is worded like the kubelet's own probe failures.
report_and_wait() {
    case $2 in
        *"HTTP/1."?" "*) echo "$1 answers with statuscode: ${2##*HTTP/1.? }" ;;
        "" | Terminated) echo "$1 gives no answer" ;;
        *) echo "$server: ${2##*: }" ;;
    esac >"$status_file.new"
    mv "$status_file.new" "$status_file"
    sleep 0.5
}

fail() {
    printf 'konduktor: the smoke request to %s failed: %s\n' "$_KONDUKTOR_SMOKE_PATH" "$1"
    kill -USR1 "$entrypoint"
    exit 1
}

while [ -n "$_KONDUKTOR_SMOKE_AFTER" ] && ! error=$(get "http://$server$_KONDUKTOR_SMOKE_AFTER"); do
    report_and_wait "$_KONDUKTOR_SMOKE_AFTER" "$error"
done

set --
while IFS= read -r header; do
    [ -z "$header" ] || set -- "$@" --header "$header"
done <<EOF
$_KONDUKTOR_SMOKE_HEADERS
EOF
[ -z "${_KONDUKTOR_SMOKE_BODY+set}" ] || set -- "$@" --post-data "$_KONDUKTOR_SMOKE_BODY"

until error=$(get "$@" "http://$server$_KONDUKTOR_SMOKE_PATH"); do
    case $error in
        # The server is still starting.
        *"Connection refused"* | *"HTTP/1."?" 503"*) report_and_wait "$_KONDUKTOR_SMOKE_PATH" "$error" ;;
        "" | Terminated) fail "no answer came in $_KONDUKTOR_SMOKE_SECONDS s" ;;
        *) fail "${error#wget: }" ;;
    esac
done

text=$(cat "$response_file")
case $text in
    *"$_KONDUKTOR_SMOKE_EXPECT"*) ;;
    *) fail "the answer lacks $_KONDUKTOR_SMOKE_EXPECT. It begins: $(echo "$text" | head -c 500)" ;;
esac
echo "konduktor: the smoke request passed"
printf 'smoke passed' >"$_KONDUKTOR_REPORT"
