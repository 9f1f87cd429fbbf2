//! Recognizes the shadow tables that gh-ost, pt-online-schema-change, Spirit and LHM make beside a
//! table that they alter.

use plugin_sdk::TableName;

pub struct ShadowTable {
    pub base: TableName,
    pub role: ShadowRole,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ShadowRole {
    /// The copy that is filled, and then takes the table's name.
    New,
    /// The tool's changelog or checkpoint table.
    Bookkeeping,
    /// The original table, after the cut-over.
    Old,
}

impl ShadowTable {
    /// LHM has prefixes. gh-ost has the suffixes `gho`, `ghc`, `ghk` and `del`, and the other tools
    /// `new`, `old` and `chkpnt`.
    pub fn of(name: &TableName) -> Option<Self> {
        let is_timestamp_char = |c: char| c.is_ascii_digit() || c == '_';
        let (base, role) = if let Some(base) = name.table.strip_prefix("lhmn_") {
            (base, ShadowRole::New)
        } else if let Some(rest) = name.table.strip_prefix("lhma_") {
            (rest.trim_start_matches(is_timestamp_char), ShadowRole::Old)
        } else {
            let (base, suffix) = name
                .table
                .strip_prefix('_')?
                .trim_end_matches(is_timestamp_char)
                .rsplit_once('_')?;
            let base_and_timestamp = base
                .rsplit_once('_')
                .filter(|(_, time)| time.len() == 14 && time.chars().all(is_timestamp_char));
            let role = match suffix {
                "new" | "gho" => ShadowRole::New,
                "ghc" | "ghk" | "chkpnt" => ShadowRole::Bookkeeping,
                "old" | "del" => ShadowRole::Old,
                _ => return None,
            };
            (base_and_timestamp.map_or(base, |(base, _)| base).trim_start_matches('_'), role)
        };
        Some(Self { base: TableName::new(&name.schema, base), role })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tools_names_lead_to_the_table() {
        let of = |name| {
            ShadowTable::of(&TableName::new("db", name))
                .map(|shadow| (shadow.base.table, shadow.role))
        };
        for (name, role) in [
            ("_log_2_gho", ShadowRole::New),
            ("__log_2_new", ShadowRole::New),
            ("lhmn_log_2", ShadowRole::New),
            ("_log_2_ghc", ShadowRole::Bookkeeping),
            ("_log_2_20260102150405_del", ShadowRole::Old),
            ("_log_2_old_20260102_150405", ShadowRole::Old),
            ("lhma_2026_01_02_15_04_05_123_log_2", ShadowRole::Old),
        ] {
            assert_eq!(of(name), Some(("log_2".into(), role)), "{name}");
        }
        assert_eq!((of("log_new"), of("_log"), of("_log_copy")), (None, None, None));
    }
}
