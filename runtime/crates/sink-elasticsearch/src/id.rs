//! Encodes a row's key as a document id. Users' indices hold these ids, so the encoding can never
//! change.

use anyhow::Result;
use plugin_sdk::Row;
use sha2::{Digest, Sha256};

/// The server's limit on the length of an id.
const MAX_ID_BYTES: usize = 512;

/// Different keys of one table always give different ids.
pub fn of(key: &[String], row: &Row) -> Result<String> {
    let id = match key {
        [only] => match row.require(only)?.canonical() {
            text if text.is_empty() => "%empty".into(),
            text => {
                text.strip_prefix('%').map_or_else(|| text.to_string(), |rest| format!("%25{rest}"))
            }
        },
        _ => {
            let escape = |name: &String| {
                Ok(row.require(name)?.canonical().replace('%', "%25").replace('_', "%5F"))
            };
            key.iter().map(escape).collect::<Result<Vec<_>>>()?.join("_")
        }
    };
    Ok(if id.len() > MAX_ID_BYTES {
        format!("%sha256:{}", hex::encode(Sha256::digest(id)))
    } else {
        id
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(json: &str) -> String {
        let row = Row::parse(json).unwrap();
        of(&row.iter().map(|(name, _)| name.to_owned()).collect::<Vec<_>>(), &row).unwrap()
    }

    #[test]
    fn the_encoding_is_frozen() {
        for (json, expected) in [
            (r#"{"a":10.50}"#, "10.5"),
            (r#"{"a":"eu_1/50%"}"#, "eu_1/50%"),
            (r#"{"a":""}"#, "%empty"),
            (r#"{"a":"%empty"}"#, "%25empty"),
            (r#"{"a":"x_y","b":"z"}"#, "x%5Fy_z"),
            (r#"{"a":"x","b":"y_z"}"#, "x_y%5Fz"),
            (r#"{"a":"%5F","b":""}"#, "%255F_"),
        ] {
            assert_eq!(id(json), expected);
        }
        assert_eq!(id(&format!(r#"{{"a":"{}"}}"#, "a".repeat(512))).len(), 512);
        assert_eq!(
            id(&format!(r#"{{"a":"{}"}}"#, "京".repeat(200))),
            "%sha256:6ecf9412c6040eacb14516b135be9661890ef0d452f098eb8eab260d5a16fc44"
        );
    }
}
