//! Renames columns the plain way: each event becomes a `serde_json::Value`, and then text again.
#![cfg(target_arch = "wasm32")]

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::OnceLock;

use serde_json::Value;

wit_bindgen::generate!({ path: "../../../plugin-sdk/wit", world: "transform" });

static NEW_NAMES: OnceLock<BTreeMap<String, String>> = OnceLock::new();

struct Rename;

impl Guest for Rename {
    fn configure(setup: Setup) -> Result<Traits, String> {
        let config = serde_json::from_str::<BTreeMap<String, _>>(&setup.config);
        let columns = config.map_err(|error| error.to_string())?.remove("columns");
        NEW_NAMES.get_or_init(|| columns.unwrap_or_default());
        Ok(Traits { stateful: false, fingerprint: String::new(), needs_full: Vec::new() })
    }

    fn process(events: Vec<u8>) -> Result<(), Failure> {
        rename_all(&events).map_err(|error| Failure { message: error.to_string(), line: None })
    }
}

fn rename_all(events: &[u8]) -> Result<(), Box<dyn Error>> {
    let mut output = Vec::with_capacity(2 * events.len());
    for line in str::from_utf8(events)?.lines() {
        if !line.is_empty() {
            let mut event: Value = serde_json::from_str(line)?;
            NEW_NAMES
                .get()
                .into_iter()
                .flatten()
                .for_each(|(old, new)| rename(&mut event, old, new));
            serde_json::to_writer(&mut output, &event)?;
        }
        output.push(b'\n');
    }
    cdc_run::plugin::host::emit(&output);
    Ok(())
}

fn rename(event: &mut Value, old: &str, new: &str) {
    for image in ["before", "after"] {
        if let Some(row) = event.get_mut(image).and_then(Value::as_object_mut)
            && let Some(value) = row.remove(old)
        {
            row.insert(new.into(), value);
        }
    }
    let columns = event.get_mut("columns").and_then(Value::as_array_mut);
    for column in columns.into_iter().flatten().filter(|column| column["name"] == old) {
        column["name"] = new.into();
    }
}

export!(Rename);
