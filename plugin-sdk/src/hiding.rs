//! Tells the host which columns and rows a plugin hides, so that it can check that none leaks.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::names::same_but_for_case;

/// What a plugin has declared through its [`Setup`](crate::Setup).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hiding {
    /// Columns whose values are secret.
    pub masks: Vec<String>,
    /// Columns that it leaves out.
    pub drops: Vec<String>,
    /// If given, it leaves out all columns but these.
    pub keeps: Option<Vec<String>>,
    /// If given, it leaves out rows, by their values in these columns.
    pub filters_by: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
struct Line {
    hides: Hiding,
}

impl Hiding {
    /// The declaration, if this line of output is one.
    pub fn parse(line: &str) -> Option<Result<Self>> {
        line.starts_with(r#"{"hides":"#).then(|| Ok(serde_json::from_str::<Line>(line)?.hides))
    }

    /// The line for [`parse`](Self::parse).
    pub fn to_line(&self) -> Result<String> {
        Ok(serde_json::to_string(&Line { hides: self.clone() })? + "\n")
    }

    /// Whether it hides nothing.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The columns that it masks or drops by name.
    pub fn named(&self) -> impl Iterator<Item = &String> {
        self.masks.iter().chain(&self.drops)
    }

    /// Whether it masks this column.
    pub fn masks(&self, column: &str) -> bool {
        self.masks.iter().any(|name| same_but_for_case(name, column))
    }

    /// Whether it masks or drops this column by name.
    pub fn names(&self, column: &str) -> bool {
        self.named().any(|name| same_but_for_case(name, column))
    }

    /// Whether this column's values stay out of its output.
    pub fn hides(&self, column: &str) -> bool {
        let lacks = |kept: &Vec<String>| !kept.iter().any(|name| same_but_for_case(name, column));
        self.names(column) || self.keeps.as_ref().is_some_and(lacks)
    }
}
