# Stages that run side by side. Each writes to a log of its own in $tools.
declare -A stages

# start NAME COMMAND...
start() {
    local name=$1
    shift
    set -m # The stage gets a process group of its own, which `stop_stages` can end whole.
    (set +m; "$@") </dev/null >"$tools/$name.log" 2>&1 &
    set +m
    stages[$name]=$!
}

# finish [--show] NAME...
# Waits for these stages. One that has failed shows its log, and ends the script.
finish() {
    local name status show=
    if [[ $1 == --show ]]; then
        show=yes
        shift
    fi
    for name; do
        status=0
        wait "${stages[$name]}" || status=$?
        unset "stages[$name]"
        if [[ $show || $status != 0 ]]; then
            cat "$tools/$name.log"
        fi
        echo "== After $SECONDS s: the stage '$name' has ended with status $status"
        [[ $status == 0 ]] || exit "$status"
    done
}

# For the script's exit, so that no stage outlives a failure.
stop_stages() {
    local name
    for name in "${!stages[@]}"; do
        kill -- "-${stages[$name]}" 2>/dev/null || true
        wait "${stages[$name]}" || true
        echo "== The stage '$name' was left unfinished. Its log ends:"
        tail -n 20 "$tools/$name.log"
    done
}
