//! Reads LogMiner's rows from the client, and buffers them until their pass is known to be
//! complete.

use std::path::Path;

use anyhow::{Context, Result};
use cdc_core::spill::SpillLog;
use oracle::Row;
use serde::{Deserialize, Serialize, Serializer, ser};

use super::connection::bytes;
use crate::mined_row::{BorrowedText, MinedRow, NO_ADDRESS};

const MEMORY_BYTES: usize = 4 << 20;

/// In the order that `FetchedRow::of` reads them.
pub const COLUMNS: &str = "SCN, TO_CHAR(TIMESTAMP, 'YYYY-MM-DD HH24:MI:SS'), RAWTOHEX(XID), \
    OPERATION_CODE, SEG_OWNER, TABLE_NAME, DATA_OBJ#, ROW_ID, THREAD#, RS_ID, ROLLBACK, STATUS, \
    INFO, SQL_REDO, CSF";
pub const CSF: usize = 14;

/// A row of `V$LOGMNR_CONTENTS`. As JSON it is a line of a capture.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct FetchedRow<'a> {
    pub scn: u64,
    pub timestamp: &'a str,
    pub xid: &'a str,
    pub operation_code: u16,
    pub seg_owner: &'a str,
    pub table_name: &'a str,
    #[serde(rename = "DATA_OBJ#")]
    pub object_id: Option<u64>,
    pub row_id: &'a str,
    #[serde(rename = "THREAD#")]
    pub thread: u32,
    pub rs_id: &'a str,
    pub rollback: u8,
    pub status: Option<u32>,
    pub info: &'a str,
    #[serde(serialize_with = "text_or_bytes")]
    pub sql_redo: &'a [u8],
}

fn text_or_bytes<S: Serializer>(bytes: &&[u8], serializer: S) -> Result<S::Ok, S::Error> {
    match serializer.is_human_readable() {
        true => serializer.serialize_str(str::from_utf8(bytes).map_err(ser::Error::custom)?),
        false => serializer.serialize_bytes(bytes),
    }
}

impl<'a> FetchedRow<'a> {
    pub fn of(row: &'a Row) -> Result<Self> {
        let text = |index: usize| anyhow::Ok(str::from_utf8(bytes(row, index)?)?);
        Ok(Self {
            scn: row.get(0)?,
            timestamp: text(1)?,
            xid: text(2)?,
            operation_code: row.get(3)?,
            seg_owner: text(4)?,
            table_name: text(5)?,
            object_id: row.get(6)?,
            row_id: text(7)?,
            thread: row.get::<_, Option<_>>(8)?.unwrap_or(0),
            rs_id: text(9)?,
            rollback: row.get::<_, Option<_>>(10)?.unwrap_or(0),
            status: row.get(11)?,
            info: text(12)?,
            sql_redo: bytes(row, 13)?,
        })
    }

    /// A row without an address never moves the cursor, and so may come again.
    pub fn has_address(&self) -> bool {
        self.thread != 0 && !matches!(self.rs_id.trim(), "" | NO_ADDRESS)
    }

    pub fn mined(&self) -> MinedRow<'a> {
        MinedRow { sql_redo: self.sql_redo.into(), ..self.without_sql() }
    }

    /// The row without its redo text.
    pub fn without_sql(&self) -> MinedRow<'a> {
        let text = |text: &'a str| Some(BorrowedText(text.into()));
        MinedRow {
            scn: self.scn,
            timestamp: text(self.timestamp),
            xid: text(self.xid),
            operation: self.operation_code.into(),
            seg_owner: text(self.seg_owner),
            table_name: text(self.table_name),
            object_id: self.object_id,
            row_id: text(self.row_id),
            rs_id: text(self.rs_id),
            rollback: self.rollback == 1,
            continues: false,
            status: self.status,
            info: text(self.info),
            src_con_name: None,
            sql_redo: Vec::new(),
        }
    }

    pub fn pack(&self) -> Result<Vec<u8>> {
        Ok(postcard::to_stdvec(self)?)
    }

    pub fn unpack(bytes: &'a [u8]) -> Result<Self> {
        Ok(postcard::from_bytes(bytes)?)
    }
}

pub struct RowBuffer {
    log: SpillLog,
    buffer: Vec<u8>,
    pub count: u64,
}

impl RowBuffer {
    pub fn new(folder: &Path) -> Self {
        Self { log: SpillLog::new(folder, MEMORY_BYTES), buffer: Vec::new(), count: 0 }
    }

    pub fn push(&mut self, row: &FetchedRow) -> Result<()> {
        self.buffer.clear();
        self.buffer = postcard::to_extend(row, std::mem::take(&mut self.buffer))?;
        self.count += 1;
        self.log.push(&[&self.buffer]).context("cannot write mined rows to the state folder")
    }

    /// Visits the rows until `visit` returns false, and says whether it never did.
    pub fn read(self, mut visit: impl FnMut(&FetchedRow) -> Result<bool>) -> Result<bool> {
        let mut continues = true;
        self.log.for_each(|record| {
            continues = continues && visit(&FetchedRow::unpack(record)?)?;
            Ok(())
        })?;
        Ok(continues)
    }
}
