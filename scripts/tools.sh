# shellcheck shell=bash
# Finds or installs the programs that ./dev needs.

RUST_PACKAGES=(rust=1.96.0 rust-std-wasm32-unknown-unknown=1.96.0)
OLDEST_RUST_MINOR=95
PYTHON_PACKAGES=(check-jsonschema==0.40.0 componentize-py==0.25.1 mypy==2.5.0 ruff==0.17.8)

# OpenSearch will not run as root, and its user cannot read root's home.
if ((EUID == 0)); then
    TOOLS=${CDC_DEV_TOOLS:-/var/cache/cdc-run}
else
    TOOLS=${CDC_DEV_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/cdc-run}
fi

say() { printf '\n== %s\n' "$*" >&2; }

fail() {
    echo "error: $*" >&2
    exit 1
}

# install_packages NAME PACKAGE…: leaves them in $TOOLS/NAME.
install_packages() {
    local folder=$TOOLS/$1 packages=("${@:2}")
    [[ -f $folder/.packages && $(<"$folder/.packages") == "${packages[*]}" ]] && return
    command -v micromamba >/dev/null ||
        fail "install micromamba (https://mamba.readthedocs.io), which fetches ${packages[*]}"
    say "Installing ${packages[*]} in $folder"
    rm -rf "$folder"
    (
        umask 022
        micromamba create --yes --quiet --prefix "$folder" \
            --override-channels --channel conda-forge "${packages[@]}" >&2
    )
    echo "${packages[*]}" >"$folder/.packages"
}

# use_package NAME PROGRAM
use_package() {
    command -v "$2" >/dev/null && return
    install_packages "$1" "$2"
    PATH=$TOOLS/$1/bin:$PATH
}

# The tools that build and check the plugins in Python, and one that checks files against a schema.
use_python() {
    local folder=$TOOLS/python
    install_packages python python=3.12 pip
    if [[ ! -f $folder/.tools || $(<"$folder/.tools") != "${PYTHON_PACKAGES[*]}" ]]; then
        "$folder/bin/python" -m pip install --quiet --root-user-action=ignore "${PYTHON_PACKAGES[@]}" >&2
        echo "${PYTHON_PACKAGES[*]}" >"$folder/.tools"
    fi
    PATH=$folder/bin:$PATH
}

# unpack_from_debian PACKAGE…: into the present folder, with what they lack. Nothing is installed.
unpack_from_debian() {
    local apt=(apt-get -o Dir::State::Lists="$PWD/apt" -o Dir::Cache="$PWD/apt" -o Debug::NoLocking=1)
    mkdir -p apt/partial apt/archives/partial
    "${apt[@]}" update &&
        "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends "$@" &&
        find apt/archives -name '*.deb' -exec dpkg-deb --extract {} . ';' &&
        rm -rf apt
}

use_promtool() {
    local folder=$TOOLS/prometheus
    command -v promtool >/dev/null && return
    if [[ ! -x $folder/usr/bin/promtool ]]; then
        say "Unpacking promtool in $folder"
        (mkdir -p "$folder" && cd "$folder" && unpack_from_debian prometheus >log 2>&1) ||
            fail "install Prometheus, so that promtool is on the PATH"
    fi
    PATH=$PATH:$folder/usr/bin
}

use_chromium() {
    command -v chromium >/dev/null && return
    ((EUID == 0)) || fail "install Chromium, so that chromium is on the PATH"
    say "Installing chromium"
    apt-get update --quiet=2
    DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --yes --no-install-recommends chromium >/dev/null
}

# use_compiler [CARGO-COMMAND…]: the user's own Rust if it will do.
use_compiler() {
    hash cc make perl || fail "install a C compiler, make and Perl; on Debian, the package build-essential"
    own_rust_will_do "$@" 2>/dev/null && return
    install_packages compiler "${RUST_PACKAGES[@]}"
    PATH=$TOOLS/compiler/bin:$PATH
}

own_rust_will_do() {
    local minor command
    minor=$(rustc --version | cut -d. -f2) || return
    ((minor >= OLDEST_RUST_MINOR)) || return
    [[ -d $(rustc --print target-libdir --target wasm32-unknown-unknown) ]] || return
    for command; do
        cargo "$command" --version >/dev/null || return
    done
}
