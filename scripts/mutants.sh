# shellcheck shell=bash
# Shows that the seeded histories have teeth: without any one of these safeguards, they fail.

# Any other setting keeps the mutant's build apart from the real one in the shared target folder.
TEST=(cargo test --locked --workspace --test end-to-end)
for crate in cdc-source-mysql cdc-source-oracle cdc-sink-sql; do
    TEST+=(--config "profile.dev.package.$crate.codegen-units=255")
done

# Takes a name, and then any number of a file in $FOLDER, its text and what replaces that. Some test
# of $SUITE must then say $WRONG.
mutant() {
    local name=$1 copy=$SERVERS/mutant text wrong
    shift
    rm -rf "$copy" && mkdir "$copy"
    git ls-files -z | xargs -0 cp --parents --target-directory "$copy"
    while (($#)); do
        text=$(<"$FOLDER/$1")
        [[ $text == *"$2"* ]] || { say "$1 no longer has: $2" && return 1; }
        echo "${text/"$2"/"$3"}" >"$copy/$FOLDER/$1"
        shift 3
    done
    (cd "$copy" && "${TEST[@]}" --quiet --no-run)
    (cd "$copy" && "${TEST[@]}" "$SUITE") &>"$copy/log" || true
    say "With $name"
    # Only a wrong row counts, since a mutant that merely stops shows nothing.
    wrong=$(grep --count "$WRONG" "$copy/log") || true
    echo "$wrong histories of $SUITE ended with a wrong row"
    ((wrong > 0))
}

# mutants [oracle|mysql]
mutants() {
    use_compiler
    use_sources
    use_servers
    export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target} CDC_TEST_HISTORIES=${CDC_TEST_HISTORIES:-64}
    [[ ${1:-} == mysql ]] || oracle_mutants
    [[ ${1:-} == oracle ]] || mysql_mutants
}

mysql_mutants() {
    local FOLDER=runtime/crates WRONG='it lacks' SUITE=mysql_source::histories
    mutant "chunks that keep the rows which have just changed" \
        source-mysql/src/stream/chunk.rs 'has_changes && self.changed_keys' 'false && self.changed_keys'
    SUITE=fault_suite mutant "a sink that forgets its position" \
        sink-sql/src/position.rs 'self.sequence >= watermark.sequence' 'self.sequence == watermark.sequence + 999'
}

oracle_mutants() {
    local FOLDER=runtime/crates/source-oracle/src/live WRONG='has other rows' SUITE=oracle_source::histories
    mutant "a cursor of the SCN alone" \
        cursor.rs 'terms.join(" OR ")' 'format!("{} AND ({})", terms[0], terms.join(" OR "))'
    mutant "no check of log coverage" \
        coverage.rs 'gap(thread, start))' 'gap(thread, start)).take(0)' \
        miner.rs 'STATUS NOT IN (0, 1, 2)' '1 = 0'
    mutant "no check for a reused log" miner.rs '!online.is_empty()' 'false'
    mutant "no floor under the start SCN" coverage.rs 'unarchived.fold(' 'unarchived.take(0).fold('
}
