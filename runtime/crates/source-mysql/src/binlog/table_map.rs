//! The event that says what columns a table had when the rows behind it were logged.

use anyhow::{Context, Result, bail, ensure};
use plugin_sdk::TableName;

use super::bytes::{Bytes, has_bit};
use crate::schema::charset::Charsets;
use crate::schema::{Column, Definition, Form, Kind};

const SIGNEDNESS: u8 = 1;
const DEFAULT_COLLATION: u8 = 2;
const NAMES: u8 = 4;
const SET_LABELS: u8 = 5;
const ENUM_LABELS: u8 = 6;
const KEY: u8 = 8;
const KEY_WITH_PREFIXES: u8 = 9;
const DEFAULT_LABEL_COLLATION: u8 = 10;
/// MariaDB keeps the hash of a long unique key in a column that no query shows.
const HIDDEN: &str = "DB_ROW_HASH_";

pub struct TableMap<'m> {
    pub id: u64,
    pub name: TableName,
    /// All but the id, which changes where the table does not.
    pub contents: &'m [u8],
    columns: Bytes<'m>,
}

/// What a table map says of its columns beside their types, each list read as far as needed.
struct Lists<'m, 'c, 's> {
    sizes: Bytes<'m>,
    signs: &'m [u8],
    numbers: usize,
    texts: Collations<'m>,
    /// Of the latest column that had one.
    collation: u64,
    label_texts: Collations<'m>,
    enum_labels: Bytes<'m>,
    set_labels: Bytes<'m>,
    charsets: &'c mut Charsets<'s>,
}

/// Either one for each column, or a default with the exceptions behind it.
struct Collations<'m> {
    default: Option<usize>,
    rest: Bytes<'m>,
    index: usize,
}

impl<'m> TableMap<'m> {
    pub fn parse(data: &'m [u8]) -> Result<Self> {
        let mut data = Bytes(data);
        let (id, _flags, contents) = (data.little(6)?, data.take(2)?, data.0);
        let mut name =
            || -> Result<&str> { Ok(str::from_utf8((data.counted()?, data.byte()?).0)?) };
        let name = TableName::new(name()?, name()?);
        Ok(Self { id, name, contents, columns: data })
    }

    /// Also gives each column's size, hidden ones too: of its value, or of the length before that.
    pub fn define(&self, charsets: &mut Charsets) -> Result<(Definition, Vec<usize>)> {
        let mut data = self.columns;
        let (types, sizes) = (data.counted()?, Bytes(data.counted()?));
        let nullable = data.take(types.len().div_ceil(8))?;
        let mut optional = [Bytes::default(); 256];
        while let Ok(field) = data.byte() {
            optional[usize::from(field)] = Bytes(data.counted()?);
        }
        let list = |field: u8| optional[usize::from(field)];
        let mut names = list(NAMES);
        ensure!(
            !names.0.is_empty(),
            "a change was logged with no column names; set binlog_row_metadata to FULL"
        );
        let collations = |default: u8| Collations::new(list(default), list(default + 1));
        let mut lists = Lists {
            sizes,
            signs: list(SIGNEDNESS).0,
            numbers: 0,
            collation: 0,
            texts: collations(DEFAULT_COLLATION)?,
            label_texts: collations(DEFAULT_LABEL_COLLATION)?,
            enum_labels: list(ENUM_LABELS),
            set_labels: list(SET_LABELS),
            charsets,
        };
        let (mut columns, mut sizes) = (Vec::new(), Vec::new());
        for (index, code) in types.iter().enumerate() {
            let name = str::from_utf8(names.counted()?)?.to_owned();
            let (kind, size) = lists.kind(*code).with_context(|| format!("column {name}"))?;
            let labels = lists.labels(&kind).with_context(|| format!("column {name}"))?;
            let collation = lists.charsets.server.collation(lists.collation).ok();
            let collation = collation.filter(|_| matches!(kind, Kind::Text { .. })).map(Into::into);
            columns.push(Column {
                name,
                kind,
                nullable: has_bit(nullable, index),
                labels,
                collation,
            });
            sizes.push(size);
        }
        let is_mariadb = lists.charsets.server.is_mariadb;
        while columns.pop_if(|last| is_mariadb && last.name.starts_with(HIDDEN)).is_some() {}

        ensure!(!columns.is_empty(), "the table has no columns");

        let (mut key, has_prefixes) = (Vec::new(), list(KEY).0.is_empty());
        let mut parts = list(if has_prefixes { KEY_WITH_PREFIXES } else { KEY });
        while !parts.0.is_empty() {
            key.push(columns.get(parts.packed()?).context("its key is damaged")?.name.clone());
            has_prefixes.then(|| parts.packed()).transpose()?;
        }
        Ok((Definition { columns, key, counter: None }, sizes))
    }
}

impl Lists<'_, '_, '_> {
    fn kind(&mut self, code: u8) -> Result<(Kind, usize)> {
        let is_number = matches!(code, 1..=5 | 8 | 9 | 13 | 246);
        // In this list the first bit is a byte's highest.
        let unsigned = has_bit(self.signs, self.numbers ^ 7);
        self.numbers += usize::from(is_number);
        let integer = |bytes: u8| (Kind::Integer { bytes, unsigned }, bytes.into());
        Ok(match code {
            1 => integer(1),
            2 => integer(2),
            9 => integer(3),
            3 => integer(4),
            8 => integer(8),
            4 => (Kind::Float, self.sizes.byte()?.into()),
            5 => (Kind::Double, self.sizes.byte()?.into()),
            246 => (Kind::Decimal { precision: self.sizes.byte()?, scale: self.sizes.byte()? }, 0),
            16 => {
                let bits = self.sizes.byte()?.saturating_add(self.sizes.byte()?.saturating_mul(8));
                (Kind::Bit { bits }, bits.div_ceil(8).into())
            }
            13 => (Kind::Year, 1),
            10 | 14 => (Kind::Date, 3),
            17 => (Kind::Timestamp { fraction: self.sizes.byte()? }, 4),
            18 => (Kind::Datetime { fraction: self.sizes.byte()? }, 5),
            19 => (Kind::Time { fraction: self.sizes.byte()? }, 3),
            245 => (Kind::Json, self.sizes.byte()?.into()),
            15 => self.sizes.little(2).and_then(|bytes| self.short(Form::Varying, bytes as u32))?,
            254 => self.fixed()?,
            252 => {
                let size = self.sizes.byte()?;
                let length = !u32::MAX.unbounded_shl(u32::from(size) * 8);
                self.collation = self.texts.next()?;
                let charset = self.charsets.server.charset(self.collation)?;
                (Kind::string(charset, Form::Large, length), size.into())
            }
            // A vector, or geometry.
            242 | 255 => {
                if code == 242 || self.charsets.server.is_mariadb {
                    self.texts.next()?;
                }
                (Kind::Bytes { form: Form::Large, length: u32::MAX }, self.sizes.byte()?.into())
            }
            _ => bail!("its type, number {code}, cannot be read; `cdc-run check` says more"),
        })
    }

    /// CHAR, BINARY, ENUM or SET.
    fn fixed(&mut self) -> Result<(Kind, usize)> {
        let (code, size) = (self.sizes.byte()?, self.sizes.byte()?);
        if !matches!(code, 247 | 248) {
            // Two more bits of the length are in the code, inverted.
            return self.short(Form::Fixed, u32::from(!code & 0x30) << 4 | u32::from(size));
        }
        let charset = self.charsets.server.charset(self.label_texts.next()?)?.into();
        Ok((if code == 247 { Kind::Enum { charset } } else { Kind::Set { charset } }, size.into()))
    }

    fn short(&mut self, form: Form, bytes: u32) -> Result<(Kind, usize)> {
        self.collation = self.texts.next()?;
        let charset = self.charsets.server.charset(self.collation)?;
        let length = bytes / self.charsets.server.char_bytes(charset)?;
        Ok((Kind::string(charset, form, length), if bytes > 255 { 2 } else { 1 }))
    }

    fn labels(&mut self, kind: &Kind) -> Result<Vec<String>> {
        let (list, charset) = match kind {
            Kind::Enum { charset } => (&mut self.enum_labels, self.charsets.get(charset)?),
            Kind::Set { charset } => (&mut self.set_labels, self.charsets.get(charset)?),
            _ => return Ok(Vec::new()),
        };
        (0..list.packed()?).map(|_| Ok(charset.decode(list.counted()?)?.into())).collect()
    }
}

impl<'m> Collations<'m> {
    fn new(mut with_default: Bytes<'m>, each: Bytes<'m>) -> Result<Self> {
        Ok(match with_default.0 {
            [] => Self { default: None, rest: each, index: 0 },
            _ => Self { default: Some(with_default.packed()?), rest: with_default, index: 0 },
        })
    }

    fn next(&mut self) -> Result<u64> {
        let (mut exception, index) = (self.rest, self.index);
        self.index += 1;
        match self.default {
            Some(default) if exception.packed().ok() != Some(index) => return Ok(default as u64),
            Some(_) => self.rest = exception,
            None => {}
        }
        Ok(self.rest.packed()? as u64)
    }
}
