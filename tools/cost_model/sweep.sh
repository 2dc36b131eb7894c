#!/usr/bin/env bash
# Times the candidates of the training and held-out calls on this GPU, in about SECONDS in all, compiling included. It
# builds nothing, so it also runs where the command was only copied to.
set -euo pipefail
[[ $# == 3 && $2 =~ ^[0-9]+$ ]] || {
    echo "usage: $0 DGJIT SECONDS TIMES_FILE" >&2
    exit 2
}
dgjit=$1 seconds=$2 out=$3
here=$(dirname "$0")
sets=$here/../../docs/performance
scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
export DG_JIT_TUNED_TABLE=none

# The training set starts with the benchmark's calls, up to an empty line.
sed '/^$/,$d' "$sets/training.txt" | cat - "$sets/held-out.txt" >"$scratch/judged"
sed '1,/^$/d' "$sets/training.txt" >"$scratch/others"
few_kernels='^((fp8|bf16)_dense|bmk_bnk_mn) '
grep -E "$few_kernels" "$scratch/others" >"$scratch/first"
grep -vE "$few_kernels" "$scratch/others" >"$scratch/last"
# The kernels that pack the calls' weights would otherwise compile one at a time, while the GPU waits.
for groups in 1 2; do
    echo "pack_fp4 n=1024 k=1024 groups=$groups"
    printf "pack_weights n=1024 k=1024 groups=$groups %s\n" 'codes=e2m1 scales='{ue8m0,e4m3} \
        'codes=int4 scales=bf16 '{block_k=128,block_k=32,'block_k=128 activations=e4m3'}
done >"$scratch/packing"

awk 'BEGIN { printf "{\"version\": 1, \"calls\": [" }
     { printf "%s{\"op\": \"%s\"", (NR > 1 ? ", " : ""), $1
       for (i = 2; i <= NF; i++) {
           split($i, pair, "=")
           printf ", \"%s\": %s", pair[1], (pair[2] ~ /^[0-9]+$/ ? pair[2] : "\"" pair[2] "\"")
       }
       print "}" }
     END { print "]}" }' "$scratch"/{packing,judged,last} >"$scratch/later.json"

# sweep FILE PERCENT: until that share of the time has passed. The order is mixed, so that a drift of the clocks falls
# on every family alike. A failed call is reported, and loses only its own times unless its kernel faulted.
sweep() {
    local calls left=$((seconds * $2 / 100 - SECONDS))
    mapfile -t calls < <(sort --random-sort --random-source="$sets/training.txt" "$scratch/$1")
    "$dgjit" bench "${calls[@]}" --sweep --csv --seconds $((left > 1 ? left : 1)) >>"$scratch/rows" || failed=1
    LC_ALL=C sort "$scratch/rows" | awk -f "$here/compact.awk" >"$out"
    echo "After $SECONDS s: $(grep -c '=' "$out") calls, $(grep -c '^[0-9]' "$out") times" >&2
}

# The other kernels compile while the first calls are timed. The calls that a fit is judged by get the most time each.
failed=0
nice "$dgjit" warmup "$scratch/later.json" --jobs $(($(nproc) > 2 ? $(nproc) - 2 : 1)) >&2 &
sweep first 24
wait $! || failed=1
sweep judged 56
sweep last 100
exit $failed
