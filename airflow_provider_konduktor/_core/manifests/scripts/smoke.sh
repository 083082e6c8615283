#!/bin/sh
# Sends a server its smoke request, while the start-up probe keeps traffic from the pod. This runs in the
# helper image's BusyBox. $1 is the entrypoint, which is told if the request fails.

entrypoint=$1
answer=${0%/job/*}/state/answer
waiting=${0%/job/*}/state/waiting
case $_KONDUKTOR_ADDRESS in
    *:*) server=[$_KONDUKTOR_ADDRESS]:$_KONDUKTOR_SERVES ;;
    *) server=$_KONDUKTOR_ADDRESS:$_KONDUKTOR_SERVES ;;
esac

get() {
    timeout "$_KONDUKTOR_SMOKE_SECONDS" wget -q -Y off -O "$answer" "$@" 2>&1
}

# The start-up probe shows this, in the words that the kubelet has for a probe of its own.
wait_after() {
    case $2 in
        *"HTTP/1."?" "*) echo "$1 answers with statuscode: ${2##*HTTP/1.? }" ;;
        "" | Terminated) echo "$1 gives no answer" ;;
        *) echo "$server: ${2##*: }" ;;
    esac >"$waiting.new"
    mv "$waiting.new" "$waiting"
    sleep 0.5
}

fail() {
    printf 'konduktor: the smoke request to %s failed: %s\n' "$_KONDUKTOR_SMOKE_PATH" "$1"
    kill -USR1 "$entrypoint"
    exit 1
}

while [ -n "$_KONDUKTOR_SMOKE_AFTER" ] && ! problem=$(get "http://$server$_KONDUKTOR_SMOKE_AFTER"); do
    wait_after "$_KONDUKTOR_SMOKE_AFTER" "$problem"
done

set --
while IFS= read -r header; do
    [ -z "$header" ] || set -- "$@" --header "$header"
done <<EOF
$_KONDUKTOR_SMOKE_HEADERS
EOF
[ -z "${_KONDUKTOR_SMOKE_BODY+set}" ] || set -- "$@" --post-data "$_KONDUKTOR_SMOKE_BODY"

until problem=$(get "$@" "http://$server$_KONDUKTOR_SMOKE_PATH"); do
    case $problem in
        # It is still loading.
        *"Connection refused"* | *"HTTP/1."?" 503"*) wait_after "$_KONDUKTOR_SMOKE_PATH" "$problem" ;;
        "" | Terminated) fail "no answer came in $_KONDUKTOR_SMOKE_SECONDS s" ;;
        *) fail "${problem#wget: }" ;;
    esac
done

text=$(cat "$answer")
case $text in
    *"$_KONDUKTOR_SMOKE_EXPECT"*) ;;
    *) fail "the answer lacks $_KONDUKTOR_SMOKE_EXPECT. It begins: $(echo "$text" | head -c 500)" ;;
esac
echo "konduktor: the smoke request passed"
printf 'smoke passed' >"$_KONDUKTOR_REPORT"
