#!/usr/bin/env bash
# Wraps rustc for ./dev fuzz. Only the crates that have parsers get coverage counters, so all
# others need no second build.
case " $* " in
*" --crate-name cdc_source_mysql "* | *" --crate-name cdc_source_oracle "* | *" --crate-name plugin_sdk "*)
    exec "$@" -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares}
    ;;
*) exec "$@" ;;
esac
