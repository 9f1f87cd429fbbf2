# shellcheck shell=bash
# The release archive, and a trial of each way to install.

# Sets ARCHIVE.
package() {
    local built=${CARGO_TARGET_DIR:-target} name folder shell
    use_compiler
    cargo build --locked --release --package cdc-run
    name=$("$built/release/cdc-run" --version | tr ' ' -)-$(uname -m)-linux
    folder=$built/package/$name
    rm -rf "$folder" && mkdir -p "$folder/completions"
    cp "$built/release/cdc-run" "$folder"
    git ls-files -z LICENSE README.md deploy docs pipelines | xargs -0 cp --parents --target-directory "$folder"
    "$folder/cdc-run" schema >"$folder/pipeline.schema.json"
    for shell in bash fish zsh; do
        "$folder/cdc-run" completions "$shell" >"$folder/completions/cdc-run.$shell"
    done
    ARCHIVE=$(realpath "$folder").tar.gz
    tar --create --gzip --owner=0 --group=0 --file "$ARCHIVE" --directory "$built/package" "$name"
    say "The archive is $ARCHIVE"
}

try_install() {
    package
    TRIAL=$(mktemp --directory)
    trap 'rm -rf "$TRIAL"' EXIT
    mkdir "$TRIAL/archive"
    tar --extract --file "$ARCHIVE" --directory "$TRIAL/archive" --strip-components=1
    try_binary "$TRIAL/archive/cdc-run"

    say "Installing the last commit with cargo"
    # With a shared target folder, cargo would take the checkout's build for that of the clone.
    env --unset=CARGO_TARGET_DIR --chdir="$TRIAL" \
        cargo install --locked --git "file://$PWD" --root "$TRIAL/cargo" cdc-run
    try_binary "$TRIAL/cargo/bin/cdc-run"
}

# Runs it in an empty folder, with no variable but an empty home.
try_binary() {
    local home
    home=$(mktemp --directory --tmpdir="$TRIAL")
    say "Trying $1"
    if ldd "$1" | grep -F -e "$TOOLS" -e "$PWD" -e "not found"; then fail "it needs those libraries"; fi
    local run=(env --ignore-environment --chdir="$home" HOME="$home" "$1")
    "${run[@]}" init "an example"
    "${run[@]}" "an example/orders.toml" --replay "an example/captures/orders.jsonl" --print=table |
        grep -F 'product_name="burr grinder"' || fail "the example has not printed its joined rows"
}
