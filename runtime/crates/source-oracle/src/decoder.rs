//! Turns table definitions and mined rows into events, for both a capture and a live database.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use cdc_core::config::TableSelector;
use cdc_core::event::Position;
use cdc_core::spill::SpillFile;
use cdc_source_kit::Batcher;
use jiff::fmt::temporal::DateTimeParser;

use crate::assembler::{CommittedTransaction, TransactionAssembler};
use crate::capture::CaptureHeader;
use crate::catalog::{Catalog, DefinitionChange};
use crate::delivery::{ChangeConsumer, Delivery};
use crate::events::EventWriter;
use crate::key_refresh::UntrustedTables;
use crate::raw::StorageFormat;
use crate::sent_rows::SentRows;

pub struct RedoDecoder {
    pub assembler: TransactionAssembler,
    pub writer: EventWriter,
    storage: StorageFormat,
}

impl RedoDecoder {
    /// What does not fit in memory spills to `folder`.
    pub fn new(
        pipeline: &str,
        tables: TableSelector,
        header: &CaptureHeader,
        folder: Arc<Path>,
    ) -> Result<Self> {
        let or =
            |value: &Option<String>, default: &str| value.clone().unwrap_or_else(|| default.into());
        let clock = DateTimeParser::new().parse_time_zone(or(&header.server_time_zone, "UTC"));
        let clock = clock.context("SERVER_TIME_ZONE")?;
        Ok(Self {
            assembler: TransactionAssembler::new(Catalog::new(tables), SpillFile::new(folder)),
            writer: EventWriter::new(pipeline, header.db.as_deref(), clock),
            storage: StorageFormat {
                charset: or(&header.characterset, "AL32UTF8"),
                national_charset: or(&header.nchar_characterset, "AL16UTF16"),
                time_zone: or(&header.db_time_zone, "UTC"),
            },
        })
    }

    /// `before` is the position just before the definition.
    pub fn send_shape(
        &mut self,
        defined: DefinitionChange,
        before: Position,
        batcher: &mut Batcher,
    ) -> Result<()> {
        match defined {
            DefinitionChange::Nothing => Ok(()),
            DefinitionChange::New(shape) => batcher.push_new_table(&shape),
            DefinitionChange::Altered(shape) => batcher.push_altered_table(&shape, before),
            DefinitionChange::Recreated(table) => {
                batcher.push_altered_table(&table.shape, before)?;
                batcher.push_change(self.writer.snapshot_truncate(&table)?)
            }
        }
    }

    pub fn deliver(
        &mut self,
        commit: &CommittedTransaction,
        consumer: &mut impl ChangeConsumer,
    ) -> Result<()> {
        let Self { assembler, writer, storage } = self;
        let (untrusted, sent) =
            (UntrustedTables::find(&commit.transaction, consumer)?, SentRows::default());
        Delivery { commit, storage, spill: &assembler.spill, writer, consumer, untrusted, sent }
            .run()
    }
}
