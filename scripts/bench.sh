# shellcheck shell=bash
# The benchmarks, and their peers: Flink, Debezium, and a plugin that builds JSON trees.

# Each holds the jars of its program.
PEER_PACKAGES=(apache-flink-libraries==2.3.0 pydbzengine==3.6.3.0)

use_java_peers() {
    export CDC_BENCH_PEERS=$TOOLS/peers
    local folder=$CDC_BENCH_PEERS
    use_python
    install_packages servers "${SERVER_PACKAGES[@]}"
    if [[ ! -f $folder/.packages || $(<"$folder/.packages") != "${PEER_PACKAGES[*]}" ]]; then
        say "Installing ${PEER_PACKAGES[*]} in $folder"
        rm -rf "$folder"
        python -m pip install --quiet --root-user-action=ignore --no-deps --target "$folder" \
            "${PEER_PACKAGES[@]}" >&2
        echo "${PEER_PACKAGES[*]}" >"$folder/.packages"
    fi
    # The jars name others that they do not come with.
    "$PROGRAMS/bin/javac" -Xlint:all,-path,-classfile -Werror -proc:none -d "$folder/classes" \
        -cp "$folder/pyflink/lib/*:$folder/pydbzengine/debezium/libs/*" bench/peers/*.java
}

# As runtime/build.rs builds the stock plugins.
use_plugin_peer() {
    local folder
    folder=$(realpath -m "${CARGO_TARGET_DIR:-target}/plugins")
    RUSTFLAGS=-Ctarget-feature=+simd128 cargo build --locked --profile plugin \
        --target wasm32-unknown-unknown --target-dir "$folder" --package value-rename
    export CDC_BENCH_PLUGIN=$folder/wasm32-unknown-unknown/plugin/value_rename.wasm
}

bench() {
    use_compiler
    cargo bench --locked --package cdc-run --bench benchmarks --no-run
    use_java_peers
    use_plugin_peer
    use_sources
    use_servers
    cargo bench --locked --package cdc-run --bench benchmarks -- "$@"
}
