#!/bin/sh
# Sends a server its smoke request, while the start-up probe keeps traffic from the pod. This runs in the
# helper image's BusyBox. $1 is the entrypoint, which is told if the request fails.

entrypoint=$1
answer=${0%/job/*}/state/answer
case $_KONDUKTOR_ADDRESS in
    *:*) server=[$_KONDUKTOR_ADDRESS]:$_KONDUKTOR_SERVES ;;
    *) server=$_KONDUKTOR_ADDRESS:$_KONDUKTOR_SERVES ;;
esac

get() {
    timeout "$_KONDUKTOR_SMOKE_SECONDS" wget -q -Y off -O "$answer" "$@" 2>&1
}

fail() {
    printf 'konduktor: the smoke request to %s failed: %s\n' "$_KONDUKTOR_SMOKE_PATH" "$1"
    kill -USR1 "$entrypoint"
    exit 1
}

while [ -n "$_KONDUKTOR_SMOKE_AFTER" ] && ! get "http://$server$_KONDUKTOR_SMOKE_AFTER" >/dev/null; do
    sleep 0.5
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
        *"Connection refused"* | *"HTTP/1."?" 503"*) sleep 0.5 ;;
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
