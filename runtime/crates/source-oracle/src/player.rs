//! Turns table definitions and mined rows into events, for both a capture and a live database.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use cdc_core::config::TableSelector;
use cdc_core::event::Position;
use cdc_core::spill::SpillFile;
use cdc_source_kit::Batcher;
use jiff::fmt::temporal::DateTimeParser;

use crate::capture::Header;
use crate::catalog::{Catalog, Defined};
use crate::commit::{Delivery, Recipient};
use crate::decoder::{Committed, Decoder};
use crate::events::EventWriter;
use crate::raw::Storage;
use crate::refresh::UntrustedTables;
use crate::sent::SentRows;

pub struct Player {
    pub decoder: Decoder,
    pub writer: EventWriter,
    storage: Storage,
}

impl Player {
    /// What does not fit in memory spills to `folder`.
    pub fn new(
        pipeline: &str,
        tables: TableSelector,
        header: &Header,
        folder: Arc<Path>,
    ) -> Result<Self> {
        let or =
            |value: &Option<String>, default: &str| value.clone().unwrap_or_else(|| default.into());
        let clock = DateTimeParser::new().parse_time_zone(or(&header.server_time_zone, "UTC"));
        let clock = clock.context("SERVER_TIME_ZONE")?;
        Ok(Self {
            decoder: Decoder::new(Catalog::new(tables), SpillFile::new(folder)),
            writer: EventWriter::new(pipeline, header.db.as_deref(), clock),
            storage: Storage {
                charset: or(&header.characterset, "AL32UTF8"),
                national_charset: or(&header.nchar_characterset, "AL16UTF16"),
                time_zone: or(&header.db_time_zone, "UTC"),
            },
        })
    }

    /// `before` is the position just before the definition.
    pub fn send_shape(
        &mut self,
        defined: Defined,
        before: Position,
        batcher: &mut Batcher,
    ) -> Result<()> {
        match defined {
            Defined::Nothing => Ok(()),
            Defined::New(shape) => batcher.new_table(&shape),
            Defined::Altered(shape) => batcher.altered_table(&shape, before),
            Defined::Recreated(table) => {
                batcher.altered_table(&table.shape, before)?;
                batcher.change(self.writer.emptied(&table)?)
            }
        }
    }

    pub fn deliver(&mut self, commit: &Committed, recipient: &mut impl Recipient) -> Result<()> {
        let Self { decoder, writer, storage } = self;
        let (untrusted, sent) =
            (UntrustedTables::find(&commit.transaction, recipient)?, SentRows::default());
        Delivery { commit, storage, spill: &decoder.spill, writer, recipient, untrusted, sent }
            .run()
    }
}
