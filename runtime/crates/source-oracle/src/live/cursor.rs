//! Tracks which of LogMiner's rows have been read.
//!
//! An SCN alone cannot say: a session may hold its redo back, and it then appears below SCNs that
//! were read long ago. An address alone cannot either: a pass leaves out a record above its end,
//! and returns a late one behind it. But a thread's log only grows at its end, so all that is
//! neither above the highest SCN returned nor behind the highest address returned has been read.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::sql::{Sql, among};
use crate::mined_row::NO_ADDRESS;

#[derive(Clone, Default, Debug, PartialEq, Serialize, Deserialize)]
pub struct RedoCursor {
    pub scn: u64,
    /// `RS_ID` by thread, exactly as it was read. Its order as text is that of the log.
    pub addresses: BTreeMap<u32, String>,
}

impl RedoCursor {
    pub fn covers(&self, scn: u64, thread: u32, address: &str) -> bool {
        scn <= self.scn
            && self.addresses.get(&thread).is_some_and(|highest| address <= highest.as_str())
    }

    pub fn raise(&mut self, scn: u64, thread: u32, address: &str) {
        self.scn = self.scn.max(scn);
        let highest = self.addresses.entry(thread).or_default();
        if address > highest.as_str() {
            address.clone_into(highest);
        }
    }

    /// The SQL condition for the rows that the cursor does not cover, and for those with no
    /// address.
    pub fn is_beyond(&self, sql: &mut Sql) -> String {
        let threads: Vec<String> = self.addresses.keys().map(u32::to_string).collect();
        let mut terms = vec![
            format!("SCN > {}", sql.bind(self.scn)),
            format!("NOT {}", among("THREAD#", &threads)),
            format!("TRIM(RS_ID) = '{NO_ADDRESS}'"),
        ];
        for (thread, address) in &self.addresses {
            terms.push(format!("(THREAD# = {thread} AND RS_ID > {})", sql.bind(address.as_str())));
        }
        format!("({})", terms.join(" OR "))
    }
}
