//! The settings that a SQL sink has, whatever its database.

use std::time::Duration;

use cdc_sink_kit::options::SinkOptions;
use plugin_sdk::TableName;

use crate::catalog::TargetName;

/// How long the server may be silent, unless the `timeout` setting says otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct SinkSettings {
    /// The server's host and port, for messages and for telling targets apart.
    pub address: String,
    /// The schema that holds the position table.
    pub position_schema: String,
    /// These two name a source table's target, and may hold `{schema}` and `{table}`.
    pub schema_template: String,
    pub table_template: String,
    pub allow_rounding: bool,
    pub allow_triggers: bool,
    pub options: SinkOptions,
}

impl SinkSettings {
    pub(crate) fn timeout(&self) -> Duration {
        self.options.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    pub(crate) fn target_name(&self, source: &TableName) -> TargetName {
        let cased = TableName::new(
            &self.options.apply_case(&source.schema),
            &self.options.apply_case(&source.table),
        );
        TargetName {
            schema: cased.fill(&self.schema_template),
            table: cased.fill(&self.table_template),
        }
    }
}
