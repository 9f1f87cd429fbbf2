//! Tries any bytes as binlog events.

use anyhow::{Context as _, Result};
use cdc_source_kit::assert_is_json;

use crate::binlog::{Layout, Query, Rows, TableMap};
use crate::gtid::GtidSet;
use crate::schema::Table;
use crate::schema::charset::Charsets;
use crate::server::Server;
use crate::sql::{Context, Statement};

/// The type of a rows event, the length of a table map, the map and the event.
pub fn rows(data: &[u8]) {
    drop(try_rows(data));
}

fn try_rows(data: &[u8]) -> Result<()> {
    let ([kind, length], rest) = data.split_first_chunk().context("too short")?;
    drop(Query::parse(*kind, rest));
    let (map, event) = rest.split_at_checked((*length).into()).context("too short")?;
    let (map, server) = (TableMap::parse(map)?, &Server::invented(*kind >= 166));
    let charsets = &mut Charsets { loaded: &mut Default::default(), server, session: None };
    let (definition, sizes) = map.define(charsets)?;
    drop(definition.shape(&map.name));
    let layout = Layout { table: Table::new(map.name, definition, charsets)?, sizes };
    let mut rows = Rows::parse(*kind, event, &layout)?;
    while !rows.is_done() {
        let mut json = String::from(r#"{"op":0"#);
        rows.write_next(&mut json, Some(&mut Vec::new()))?;
        assert_is_json(&(json + "}"));
    }
    Ok(())
}

pub fn sql(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    // The second has ANSI_QUOTES and NO_BACKSLASH_ESCAPES.
    for sql_mode in [0, 1 << 2 | 1 << 20] {
        Statement::parse(&text, Context { schema: "db", sql_mode, folds: sql_mode > 0 });
    }
    if let Ok(set) = text.parse::<GtidSet>() {
        assert!(set.to_string().parse::<GtidSet>().is_ok_and(|again| again == set), "{text}");
        drop(set.sids());
    }
}
