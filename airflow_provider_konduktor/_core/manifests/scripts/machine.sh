# shellcheck shell=sh disable=SC2154 # entrypoint.sh sets the names.
# Gives the user's scripts what they would find on a machine of their own: a home, sudo, the GPU driver, and a
# number of threads that suits the pod.

_k_prepare_machine() {
    _k_choose_home
    _k_limit_threads
    # Nobody can answer a prompt, and the container's Python is the job's alone.
    export DEBIAN_FRONTEND="${DEBIAN_FRONTEND:-noninteractive}"
    export PIP_BREAK_SYSTEM_PACKAGES="${PIP_BREAK_SYSTEM_PACKAGES:-1}"
    export UV_BREAK_SYSTEM_PACKAGES="${UV_BREAK_SYSTEM_PACKAGES:-1}"
    # GKE mounts the driver here, and leaves it to the image to look there.
    if [ -d /usr/local/nvidia/lib64 ]; then
        export PATH="$PATH:/usr/local/nvidia/bin"
        export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64"
    fi
    # It comes last, so that a real sudo takes over once setup has installed one.
    if [ "$_k_user_id" = 0 ] && ! command -v sudo >/dev/null && _k_install sudo "$_k_state/fallback/sudo"; then
        export PATH="$PATH:$_k_state/fallback"
    fi
    ! _k_has_script ray || _k_install ray "$HOME/sky_templates/ray/start_cluster"
    for _k_name in ${_KONDUKTOR_WORKDIR:+sky_workdir konduktor_workdir}; do
        [ -e "$HOME/$_k_name" ] || _k_tool ln -s "$_KONDUKTOR_WORKDIR" "$HOME/$_k_name" 2>/dev/null
    done
}

# Copies the script $1 to the path $2, as a program.
_k_install() {
    { _k_tool mkdir -p "${2%/*}" && _k_tool cp "$_k_home/job/$1.sh" "$2" && _k_tool chmod 755 "$2"; } 2>/dev/null
}

# Under a user id that the image does not know, HOME is / or another user's, and Python cannot find a user name.
_k_choose_home() {
    while read -r _k_key _k_user_id _; do
        [ "$_k_key" != Uid: ] || break
    done </proc/self/status
    _k_user=user$_k_user_id
    [ ! -r /etc/passwd ] || while IFS=: read -r _k_name _ _k_number _; do
        [ "$_k_number" != "$_k_user_id" ] || { _k_user=$_k_name && break; }
    done </etc/passwd
    export USER="${USER:-$_k_user}"
    # A folder that does not exist yet may be on a volume, and the task's own may be the target of a mount.
    if [ ! -e "$HOME" ] && { _k_in_list HOME "$_KONDUKTOR_OWN_NAMES" || _k_tool mkdir -p "$HOME" 2>/dev/null; }; then
        return 0
    fi
    [ ! -w "$HOME" ] && [ -d "$_k_home/home" ] || return 0
    [ "${HOME:-/}" = / ] || for _k_file in "$HOME"/* "$HOME"/.[!.]*; do
        [ ! -e "$_k_file" ] || _k_link_into_home "$_k_file" 2>/dev/null
    done
    export HOME="$_k_home/home"
}

# Keeps an entry of the image's home. Programs add to ~/.cache and ~/.bashrc, so those cannot be links.
_k_link_into_home() {
    if [ -f "$1" ]; then
        _k_tool cp "$1" "$_k_home/home/"
    elif [ "${1##*/}" = .cache ]; then
        _k_tool mkdir -p "$_k_home/home/.cache"
        for _k_entry in "$1"/*; do
            [ ! -e "$_k_entry" ] || _k_tool ln -s "$_k_entry" "$_k_home/home/.cache/"
        done
    else
        _k_tool ln -s "$1" "$_k_home/home/"
    fi
}

# Libraries count the node's cores. MKL, OpenBLAS, NumExpr and nproc follow OMP_NUM_THREADS.
_k_limit_threads() {
    [ "${_KONDUKTOR_CPUS:-0}" -gt 0 ] || return 0
    if [ "$_KONDUKTOR_PROCESSES" != 0 ]; then
        _k_threads=$((_KONDUKTOR_CPUS / _KONDUKTOR_PROCESSES))
        [ "$_k_threads" -gt 0 ] || _k_threads=1
        [ -n "$OMP_NUM_THREADS" ] || { export OMP_NUM_THREADS="$_k_threads" && _k_set_threads=1; }
    fi
    for _k_name in PYTHON_CPU_COUNT LOKY_MAX_CPU_COUNT RAYON_NUM_THREADS POLARS_MAX_THREADS PJRT_NPROC GOMAXPROCS MAX_JOBS; do
        eval "export $_k_name=\"\${$_k_name:-$_KONDUKTOR_CPUS}\""
    done
}

# Ray limits each worker's threads only if OMP_NUM_THREADS is unset, and Python code may start Ray. This runs after
# setup, which may fetch that code.
_k_leave_threads_to_ray() {
    [ -n "$_k_set_threads" ] && [ "$_KONDUKTOR_PROCESSES" = 1 ] || return 0
    ! _k_tool grep -qsE 'import ([[:alnum:]_. ]+, *)*ray([^[:alnum:]_]|$)|from ray(\.[[:alnum:]_.]+)? import' \
        "$_k_home/job/function.json" ./*.py ./*/*.py 2>/dev/null || unset OMP_NUM_THREADS
}

# Fails if the pod requested GPUs and has none. Most trainers would go on with the CPU.
# shellcheck disable=SC2329 # Called through _k_await.
_k_check_gpus() {
    if [ "$_KONDUKTOR_GPU_RESOURCE" = amd.com/gpu ]; then
        set -- /dev/kfd
    else
        _k_answer=$(nvidia-smi -L 2>&1)
        case $?:$_k_answer in
            *'GPU '[0-9]*) return 0 ;;
            # The image lacks the program, or its C library. WSL and Jetson have the other two devices.
            12[67]:*) set -- /dev/nvidia[0-9]* /dev/dxg /dev/nvmap ;;
            *) _k_log "this pod requested GPUs, and nvidia-smi says: $_k_answer" && return 1 ;;
        esac
    fi
    for _k_file; do
        [ ! -e "$_k_file" ] || return 0
    done
    _k_log "this pod requested GPUs, and has no device $1. Check the driver of the node $KONDUKTOR_NODENAME, and" \
        "whether pods there need a runtimeClassName in pod_config"
    return 1
}
