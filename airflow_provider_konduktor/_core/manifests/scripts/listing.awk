# Turns the output of `stat` into a listing, and tells the logs from the files of a checkpoint.
# `logs` has the files that were seen to be appended to. `opened` says since when each file has been open, and
# this rewrites it as `opened_file`.

input == "logs" { is_log[$0] }
input == "opened" { opened_at[$1] = $2 }
input == "writers" { is_open[$2] }
input == "interrupted" { was_interrupted[$1, $2] }

# TYPE|MODE|SIZE|CTIME IN SECONDS|CTIME AS TEXT|INODE|./PATH
input == "stat" {
    path = substr($0, length($1 $2 $3 $4 $5 $6) + 9)
    if ($1 == "directory") print rank, "dir", $2, 0, 0, 0, "", path
    else print rank, ($1 ~ /link/ ? "link" : kind_of_file()), $2, $3, $4 substr($5, 20, 10), $6, "", path
}

function kind_of_file(    seconds) {
    if (path in is_log || has_log_name(path)) return "log"
    if (!($6 in is_open) && !(($6, $5) in was_interrupted)) return "file"
    if (!($6 in is_open) && !($6 in opened_at)) return "open"
    if (!($6 in opened_at)) opened_at[$6] = now
    still_open = still_open $6 "|" opened_at[$6] "\n"
    # `now` is in hundredths of a second.
    seconds = (now - opened_at[$6]) / 100
    return seconds < (may_be_log(path, $3) ? 5 : 600) ? "open" : "log"
}

END { printf "%s", still_open >opened_file }
