//! Fuzz targets for the binlog decoder and the SQL parser.

use anyhow::{Context as _, Result};
use cdc_source_kit::assert_is_json;

use crate::binlog::{MappedTable, QueryEvent, RowLayout, RowsEvent, TableMap};
use crate::gtid::GtidSet;
use crate::history::{LoggedStatement, SchemaHistory};
use crate::schema::RowEncoder;
use crate::schema::charset::CharsetLoader;
use crate::server::Server;
use crate::sql::{Statement, StatementContext};

/// The input is the type of a rows event, the length of a table map, the map and the event.
pub fn rows(data: &[u8]) {
    drop(try_rows(data));
}

fn try_rows(data: &[u8]) -> Result<()> {
    let ([kind, length], rest) = data.split_first_chunk().context("too short")?;
    drop(QueryEvent::parse(*kind, rest));
    let (map, event) = rest.split_at_checked((*length).into()).context("too short")?;
    let (map, server) = (TableMap::parse(map)?, &Server::stub(*kind >= 166));
    let charsets = &mut CharsetLoader { loaded: &mut Default::default(), server, session: None };
    let MappedTable { definition, sizes, is_logged } =
        map.describe(None, charsets)?.context("it has no names")?;
    drop(definition.shape(&map.name));
    let layout = RowLayout {
        table: RowEncoder::new(map.name, definition, charsets)?,
        sizes,
        is_logged,
        json_style: crate::binlog::JsonStyle::Mysql8,
    };
    let mut rows = RowsEvent::parse(*kind, event, &layout)?;
    while !rows.is_done() {
        let mut json = String::from(r#"{"op":0"#);
        rows.write_next(&mut json, Some(&mut Default::default()))?;
        assert_is_json(&(json + "}"));
    }
    Ok(())
}

pub fn sql(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    // The second has ANSI_QUOTES and NO_BACKSLASH_ESCAPES.
    for sql_mode in [0, 1 << 2 | 1 << 20] {
        let mut history = SchemaHistory::default();
        history.add_databases([("db".into(), "utf8mb4".into())]);
        for text in ["CREATE TABLE t (id INT PRIMARY KEY, a TEXT, b ENUM('x'))", &text] {
            let statement = Statement::parse(
                text,
                StatementContext { schema: "db", sql_mode, ignores_case: sql_mode > 0 },
            );
            let (default_schema, server_collation) = ("db".into(), None);
            let logged = LoggedStatement {
                statement,
                default_schema,
                sql_mode,
                server_collation,
                is_thread_specific: false,
            };
            history.apply(&logged, &Server::stub(sql_mode > 0), |_| true);
        }
    }
    if let Ok(set) = text.parse::<GtidSet>() {
        assert!(set.to_string().parse::<GtidSet>().is_ok_and(|again| again == set), "{text}");
        drop(set.sids());
    }
}
