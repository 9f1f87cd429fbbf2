//! Reads a table for comparing.

use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;
use cdc_mysql_client::within;
use cdc_sink_kit::ownership::TargetWriter;
use cdc_sink_kit::view::{ComparableRow, TargetReader};
use mysql_async::prelude::Queryable;
use plugin_sdk::{Row, Shape};

use crate::layout::Layout;
use crate::link::{Link, Name};
use crate::registry::Registry;
use crate::table::Table;
use crate::watchdog::SILENCE;
use crate::{Settings, image, link};

pub struct TableView {
    link: Link,
    table: Table,
    has_own_columns: bool,
    writers: Vec<TargetWriter>,
    /// For a keyless table, the pipeline that has written as many rows as it has.
    sole_writer: Option<String>,
}

impl TableView {
    pub async fn open(
        mut link: Link,
        name: Name,
        shape: &Shape,
        settings: &Settings,
    ) -> Result<Self> {
        let (layout, mut shape) = (Layout::read(&mut link, &name).await?, shape.clone());
        let has_own_columns = layout
            .columns
            .iter()
            .any(|column| !column.generated && !matches!(shape.find(&column.name), Ok(Some(_))));
        shape.columns.retain(|column| !column.volatile);
        let registry = Registry::read(&mut link).await?;
        let mut sole_writer = None;
        if shape.key.is_empty() {
            let rows = link.count(&name, "TRUE", Vec::new()).await?;
            let sole = registry.of(&name).find(|registered| registered.rows >= rows);
            sole_writer = sole.map(|registered| registered.writer.pipeline.clone());
        }
        let writers = registry.of(&name).map(|registered| registered.writer.clone()).collect();
        let table = Table::new(name, &shape, (&layout, &link), settings)?;
        Ok(Self { link, table, has_own_columns, writers, sole_writer })
    }
}

#[async_trait(?Send)]
impl TargetReader for TableView {
    fn image(&self, row: &Row) -> ComparableRow {
        image::of_row(&self.table, row)
    }

    fn needs_delete_before_write(&self) -> bool {
        self.table.can_clash && !self.has_own_columns && !self.table.policy.keeps_rows()
    }

    fn writers(&self) -> Vec<TargetWriter> {
        self.writers.clone()
    }

    fn has_only_rows_of(&self, pipeline: &str) -> bool {
        self.sole_writer.as_deref() == Some(pipeline)
    }

    async fn scan(
        &mut self,
        _scratch: &Path,
        take: &mut dyn FnMut(ComparableRow) -> Result<()>,
    ) -> Result<()> {
        let Self { link, table, .. } = self;
        let read = async {
            let query = image::select(table);
            let mut rows = within(SILENCE * 10, link.connection.exec_iter(query, ())).await?;
            while let Some(row) = within(SILENCE * 10, rows.next()).await? {
                take(image::of_stored(table, row))?;
            }
            Ok(())
        };
        read.await.map_err(link::judge)
    }
}
