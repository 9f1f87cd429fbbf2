# shellcheck shell=bash
# Runs libFuzzer on the parsers, with a stable compiler.

# fuzz [SECONDS] [TARGET…]
fuzz() {
    local folder=${CARGO_TARGET_DIR:-$PWD/target} targets=("${@:2}") target
    ((${#targets[@]})) || mapfile -t targets < <(basename -s .seeds runtime/fuzz/*.seeds)
    use_compiler
    RUSTC_WORKSPACE_WRAPPER=$PWD/scripts/instrument.sh \
        cargo build --locked --workspace --example fuzz --features cdc-run/fuzz
    for target in "${targets[@]}"; do
        say "Fuzzing $target; its corpus and findings are in $folder/fuzz"
        mkdir -p "$folder/fuzz/$target"
        (cd "$folder/fuzz/$target" && CDC_FUZZ=$target "$folder/debug/examples/fuzz" . \
            -max_total_time="${1:-600}" -timeout=10 -verbosity=0 -print_final_stats=1 \
            -artifact_prefix="$folder/fuzz/")
    done
}
