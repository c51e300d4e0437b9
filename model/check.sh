#!/bin/sh
# Searches every state of each model, then takes out one mechanism at a time and expects the search to fail.
set -eu
for program in spin cc; do
    command -v $program > /dev/null || { echo "error: \`$program\` is needed: apt-get install spin gcc" >&2; exit 2; }
done
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cp "$(dirname "$0")"/*.pml "$folder"
cd "$folder"

# MODEL, the compiler's optimisation, then options for Spin. Leaves the verifier's report in the file `report`.
search() {
    model=$1 optimisation=$2
    shift 2
    spin "$@" -a "$model.pml" > report || fail "Spin cannot read $model.pml"
    cc "$optimisation" -w -o pan pan.c
    ./pan -a -n -m5000000 -w24 > report || true
}

fail() {
    cat report
    echo "error: $1" >&2
    exit 1
}

holds() {
    search "$1" -O2
    grep -q 'errors: 0$' report || fail "$1.pml breaks a promise"
    # The verifier also reports no errors when it has run out of depth or memory.
    ! grep -qE 'too small|not completed|out of memory' report || fail "the search of $1.pml was cut short"
    echo "$1: every promise holds in $(awk '/states, stored/ {print $1}' report) states"
}

breaks() {
    search "$1" -O0 "-DWITHOUT_$2"
    # A run that never settles is what Spin calls an acceptance cycle.
    broken=$(sed -n 's/^pan:1: assertion violated \([a-z_]*\) .*/\1/p; s/^pan:1: acceptance cycle.*/everything_settles/p' report)
    echo "$broken" | grep -qxE "$3" || fail "$1.pml without $2 does not break $3"
    echo "$1 without $2: breaks $broken"
}

holds events
breaks events MARK_AFTER_CONFIRM nothing_is_lost
breaks events TOKEN one_effect
breaks events POSITION 'one_effect|in_order'
breaks events ACK_AFTER_COMMIT nothing_is_lost
breaks events LEASE_END everything_settles
breaks events SWEEP everything_settles
holds job
breaks job TOKEN one_effect
