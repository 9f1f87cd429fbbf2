//! Carries the traits that the WIT interface has no field for to the host, as a line of output.

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// What a plugin has declared through its [`Traits`](crate::Traits). The lists hold table patterns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Declarations {
    /// Tables whose rows it stores, where a worker needs only the rows of its own partitions.
    pub by_key: Vec<String>,
    /// Tables whose rows it stores, where every worker needs all the rows.
    pub broadcast: Vec<String>,
    /// The tables that it reads. If there are none, it may read any.
    pub reads: Vec<String>,
    /// It is told where each transaction ends.
    pub transactions: bool,
    /// Several instances of it may share the rows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shards: bool,
    /// What tells it from other transforms with the same plugin.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub label: String,
    /// What it does and stores, for `cdc-run explain`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub explanation: String,
}

#[derive(Serialize, Deserialize)]
struct Line {
    declares: Declarations,
}

impl Declarations {
    /// The declaration, if this line of output is one.
    pub fn parse(line: &str) -> Option<Result<Self>> {
        let is_declaration = line.starts_with(r#"{"declares":"#);
        is_declaration.then(|| Ok(serde_json::from_str::<Line>(line)?.declares))
    }

    /// The line for [`parse`](Self::parse).
    pub fn to_line(&self) -> Result<String> {
        Ok(serde_json::to_string(&Line { declares: self.clone() })? + "\n")
    }

    /// Whether the plugin has said how workers can share its state.
    pub fn is_partitioned(&self) -> bool {
        !self.by_key.is_empty() || !self.broadcast.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Traits;
    use crate::names::TablePattern;

    #[test]
    fn a_declaration_travels_as_one_line() {
        let [orders, products] =
            ["orders", "shop.p*"].map(|text| TablePattern::parse(text).unwrap());
        let traits = Traits::stateful("1").partitioned_by_key(&orders).broadcast(&products);
        let declared = traits.reads(&orders).follows_transactions().declarations;
        let line = r#"{"declares":{"by_key":["orders"],"broadcast":["shop.p*"],"reads":["orders"],"transactions":true}}"#;
        assert_eq!(declared.to_line().unwrap(), format!("{line}\n"));
        assert_eq!(Declarations::parse(line).unwrap().unwrap(), declared);
        assert!(Declarations::parse(&line.replace("broadcast", "brodcast")).unwrap().is_err());
    }
}
