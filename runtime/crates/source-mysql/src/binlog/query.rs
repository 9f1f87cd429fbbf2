//! Parses query events, which hold a statement as text.

use std::borrow::Cow;

use anyhow::Result;

use super::bytes::ByteReader;

pub const QUERY: u8 = 2;
pub const EXECUTE_LOAD: u8 = 18;
pub const COMPRESSED_QUERY: u8 = 165;

pub struct QueryEvent<'q> {
    /// The session's default schema.
    pub schema: &'q str,
    pub sql_mode: u64,
    /// The collation of `text`.
    pub collation: Option<u64>,
    /// The session's default for new databases.
    pub server_collation: Option<u64>,
    pub text: Cow<'q, [u8]>,
}

impl<'q> QueryEvent<'q> {
    pub fn parse(kind: u8, data: &'q [u8]) -> Result<Self> {
        let mut data = ByteReader(data);
        let (_thread_and_time, schema_length) = (data.take(8)?, data.byte()?);
        let (_error, settings_length) = (data.take(2)?, data.little_endian(2)?);
        data.take(if kind == EXECUTE_LOAD { 13 } else { 0 })?;
        let mut settings = ByteReader(data.take(settings_length.try_into()?)?);
        let schema = str::from_utf8(data.take(schema_length.into())?)?;
        data.byte()?;
        let text = if kind == COMPRESSED_QUERY { data.inflate()?.into() } else { data.0.into() };

        let mut query = Self { schema, sql_mode: 0, collation: None, server_collation: None, text };
        // Both kinds of server write these first.
        loop {
            match settings.byte().ok() {
                Some(0 | 3) => _ = settings.take(4)?,
                Some(1) => query.sql_mode = settings.little_endian(8)?,
                Some(6) => _ = settings.prefixed_bytes(1)?,
                Some(4) => {
                    let (collation, _of_connection) =
                        (Some(settings.little_endian(2)?), settings.take(2)?);
                    return Ok(Self {
                        collation,
                        server_collation: Some(settings.little_endian(2)?),
                        ..query
                    });
                }
                _ => return Ok(query),
            }
        }
    }
}
