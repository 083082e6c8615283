#!/bin/sh
# What the task runs as rclone, ssh, scp or sftp: the real one, with the job's settings.
if [ "${0##*/}" = rclone ]; then
    SSL_CERT_DIR="${0%/bin/*}/rclone/certs:${SSL_CERT_DIR:-/etc/ssl/certs}" exec "${0%/bin/*}/rclone/rclone" "$@"
fi
exec "/run/konduktor/ssh/real/${0##*/}" -F /run/konduktor/ssh/config "$@"
