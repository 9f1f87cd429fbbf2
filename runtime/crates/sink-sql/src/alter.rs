//! Runs the changes that a table needs, and says what to do where the server refuses one.

use anyhow::{Result, bail};
use cdc_core::RESYNC;
use cdc_mysql_client as mysql_client;
use cdc_sink_kit::TransientError;
use cdc_sink_kit::options::Options;
use tracing::info;

use crate::link;
use crate::link::{Link, Name};

const DUPLICATE_COLUMN: u16 = 1060;
const ROW_TOO_LARGE: u16 = 1118;
/// A default or an ON UPDATE that the column's type cannot have.
const UNFIT_DEFAULT: [u16; 3] = [1067, 1101, 1294];
const UNSUPPORTED_IN_TIDB: u16 = 8200;

#[derive(Default)]
pub struct Plan {
    /// TiDB before 6.2 takes only one in each statement.
    changes: Vec<Change>,
    /// The old and the new name of each column whose values must be moved, quoted.
    pub moved_columns: Vec<(String, String)>,
}

#[derive(Clone)]
struct Change {
    start: String,
    /// The column's type and attributes, where the clause ends in those.
    definition: Option<String>,
}

impl Plan {
    /// Says whether there was anything to do.
    pub async fn apply(&self, link: &mut Link, name: &Name, options: &Options) -> Result<bool> {
        if self.changes.is_empty() {
            return Ok(false);
        }
        let statement = |clause: &str| format!("ALTER TABLE {} {clause}", name.quoted());
        let all: Vec<String> =
            self.changes.iter().map(|change| statement(&change.clause())).collect();
        options.policy.allow(&all.join("; "))?;
        // Each statement may copy the whole table. Where they fail together, each says why by itself.
        if self.changes.len() > 1 && !link.is_tidb {
            let clauses = self.changes.iter().map(Change::clause).collect::<Vec<_>>().join(", ");
            match link.define(&statement(&clauses)).await {
                Ok(()) => {
                    info!("altered {name}: {clauses}");
                    return Ok(true);
                }
                Err(error) if mysql_client::passes(&error) => return Err(error),
                Err(_) => {}
            }
        }
        for mut change in self.changes.iter().cloned() {
            let code = |outcome: &Result<()>| outcome.as_ref().err().and_then(mysql_client::code);
            let outcome = loop {
                let outcome = link.define(&statement(&change.clause())).await;
                match code(&outcome).and_then(|code| change.definition_after(code)) {
                    Some(definition) => change.definition = Some(definition),
                    None => break outcome,
                }
            };
            let remedy = match code(&outcome) {
                Some(DUPLICATE_COLUMN) => {
                    bail!(TransientError(format!("another pipeline is altering {name}")))
                }
                Some(UNSUPPORTED_IN_TIDB) => {
                    "TiDB cannot make this change to a table, such as to its key. Drop the table"
                        .into()
                }
                _ => format!(
                    "Change {name} yourself so that it fits the source, and run again. Or drop it"
                ),
            };
            match outcome {
                Err(error) if !mysql_client::passes(&error) => {
                    bail!(
                        "{name} cannot follow its source: {}. {remedy}, and {RESYNC}",
                        link::judge(error)
                    )
                }
                outcome => outcome?,
            }
            info!("altered {name}: {}", change.clause());
        }
        Ok(true)
    }

    pub fn push(&mut self, clause: String) {
        self.changes.push(Change { start: clause, definition: None });
    }

    /// Leaves none, for a caller that joins them with others.
    pub fn take_clauses(&mut self) -> Vec<String> {
        self.changes.drain(..).map(|change| change.clause()).collect()
    }

    pub fn define(&mut self, start: String, definition: &str) {
        self.changes.push(Change { start, definition: Some(definition.into()) });
    }
}

impl Change {
    fn clause(&self) -> String {
        match &self.definition {
            Some(definition) => format!("{} {definition}", self.start),
            None => self.start.clone(),
        }
    }

    /// Another definition to try, where the server has refused this one with `code`.
    fn definition_after(&self, code: u16) -> Option<String> {
        let definition = self.definition.as_deref()?;
        if UNFIT_DEFAULT.contains(&code) {
            // The sink writes every column, and so needs neither.
            let comment = definition.find(" COMMENT '").unwrap_or(definition.len());
            let start = [" DEFAULT ", " ON UPDATE "].map(|word| definition[..comment].find(word));
            let start = start.into_iter().flatten().min()?;
            return Some([&definition[..start], &definition[comment..]].concat());
        }
        let (kind, rest) = definition.split_once(')').filter(|_| code == ROW_TOO_LARGE)?;
        match kind.to_lowercase().split('(').next()? {
            "varchar" => Some(format!("TEXT{rest}")),
            "varbinary" => Some(format!("BLOB{rest}")),
            _ => None,
        }
    }
}
