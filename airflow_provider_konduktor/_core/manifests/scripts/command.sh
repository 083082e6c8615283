#!/bin/sh
# This is installed on the task's PATH as rclone, ssh, scp or sftp. It runs the real program with the job's
# settings.
if [ "${0##*/}" = rclone ]; then
    SSL_CERT_DIR="${0%/bin/*}/rclone/certs:${SSL_CERT_DIR:-/etc/ssl/certs}" exec "${0%/bin/*}/rclone/rclone" "$@"
fi
exec "/run/konduktor/ssh/real/${0##*/}" -F /run/konduktor/ssh/config "$@"
