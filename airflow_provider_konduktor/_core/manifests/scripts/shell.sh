#!/bin/sh
# `airflow konduktor exec` runs this in the task's container. It starts the command $@, or a shell, with the
# variables that the entrypoint has added for `run`.

# shellcheck disable=SC1091 # The entrypoint writes it.
[ ! -e "${0%/job/*}/state/variables" ] || . "${0%/job/*}/state/variables"
[ $# = 0 ] || exec "$@"
exec "$(command -v bash || echo /bin/sh)"
