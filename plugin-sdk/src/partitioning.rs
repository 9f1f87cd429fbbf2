//! Carries a plugin's declaration of how its state is partitioned to the host, as a line of output.

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// What a plugin has declared through its [`Traits`](crate::Traits). Each entry is a table pattern.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StatePartitioning {
    /// Tables whose rows it stores, where a worker needs only the rows of its own partitions.
    pub by_key: Vec<String>,
    /// Tables whose rows it stores, where every worker needs all the rows.
    pub broadcast: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Line {
    partitions: StatePartitioning,
}

impl StatePartitioning {
    /// The declaration, if this line of output is one.
    pub fn parse(line: &str) -> Option<Result<Self>> {
        let is_declaration = line.starts_with(r#"{"partitions":"#);
        is_declaration.then(|| Ok(serde_json::from_str::<Line>(line)?.partitions))
    }

    /// The line for [`parse`](Self::parse).
    pub fn to_line(&self) -> Result<String> {
        Ok(serde_json::to_string(&Line { partitions: self.clone() })? + "\n")
    }

    /// Whether the plugin has declared nothing.
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty() && self.broadcast.is_empty()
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
        let declared =
            Traits::stateful("1").partitioned_by_key(&orders).broadcast(&products).partitioning;
        let line = r#"{"partitions":{"by_key":["orders"],"broadcast":["shop.p*"]}}"#;
        assert_eq!(declared.to_line().unwrap(), format!("{line}\n"));
        assert_eq!(StatePartitioning::parse(line).unwrap().unwrap(), declared);
        assert!(StatePartitioning::parse(&line.replace("broadcast", "brodcast")).unwrap().is_err());
    }
}
