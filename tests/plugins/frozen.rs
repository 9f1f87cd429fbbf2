//! Stands for every plugin that was compiled against the first interface. It uses no SDK, and each
//! call that the host offers. Neither this file nor its WIT may ever change.

use self::cdc_run::plugin::host::{self, Level};

wit_bindgen::generate!({ path: "frozen-1.0.0.wit", world: "transform" });

struct Frozen;

impl Guest for Frozen {
    fn configure(setup: Setup) -> Result<Traits, String> {
        let Setup { config, files, tables, tables_complete } = setup;
        host::log(
            Level::Info,
            &format!("{config} {files:?} {} {tables_complete}", tables.lines().count()),
        );
        let needs_full = vec![("S".into(), "T".into())];
        Ok(Traits { stateful: true, fingerprint: "first".into(), needs_full })
    }

    /// Numbers the new rows, from 1 again after a truncate.
    fn process(events: Vec<u8>) -> Result<(), Failure> {
        for (index, line) in (0..).zip(String::from_utf8_lossy(&events).lines()) {
            if line.contains("\"fail\"") {
                return Err(Failure { message: "it was told to".into(), line: Some(index) });
            }
            if line.contains("\"panic\"") {
                host::panicked("it gives up", Some(index));
                unreachable!();
            }
            if line.contains("\"op\":\"t\"") {
                host::state_clear(b"row", None);
            }
            let count = host::state_scan(b"row", None, 1000).len() + 1;
            if line.contains("\"op\":\"c\"") {
                let key = format!("row {count}").into_bytes();
                host::state_write(&[(key.clone(), Some(vec![7]))]);
                assert_eq!(host::state_get(&[key, b"none".into()]), [Some(vec![7]), None]);
            }
            let numbered = line.replace("\"after\":{", &format!("\"after\":{{\"N\":{count},"));
            host::emit(format!("{numbered}\n").as_bytes());
        }
        Ok(())
    }
}

export!(Frozen);
