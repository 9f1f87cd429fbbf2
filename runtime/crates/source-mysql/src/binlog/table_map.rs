//! Parses table map events, which give a table's columns at the time when its rows were logged.

use anyhow::{Context, Result, bail, ensure};
use plugin_sdk::TableName;

use super::bytes::{ByteReader, has_bit};
use crate::schema::charset::CharsetLoader;
use crate::schema::{ColumnDefinition, ColumnType, StringStorage, TableDefinition, TableSchema};
use crate::server::charset_of;

const SIGNEDNESS: u8 = 1;
const DEFAULT_COLLATION: u8 = 2;
const NAMES: u8 = 4;
const SET_LABELS: u8 = 5;
const ENUM_LABELS: u8 = 6;
const KEY: u8 = 8;
const KEY_WITH_PREFIXES: u8 = 9;
const DEFAULT_LABEL_COLLATION: u8 = 10;
/// MariaDB keeps the hash of a long unique key in a column that no query shows.
const HIDDEN_COLUMN_PREFIX: &str = "DB_ROW_HASH_";

pub struct TableMap<'m> {
    pub id: u64,
    pub name: TableName,
    columns: ByteReader<'m>,
}

/// A table's columns as of one table map.
pub struct MappedTable {
    pub definition: TableDefinition,
    /// For each column, hidden ones too: the size of its value, or of its length prefix.
    pub sizes: Vec<usize>,
    /// The map has full metadata, and so has told all of it.
    pub is_logged: bool,
}

/// What a table map says of its columns beside their types, each list read as far as needed.
struct ColumnMetadata<'m, 'c, 's> {
    sizes: ByteReader<'m>,
    signs: &'m [u8],
    numeric_columns: usize,
    text_collations: CollationList<'m>,
    /// The collation of the latest column that had one.
    collation: Option<String>,
    /// The schema history's column at the present index, which gives what the map lacks.
    tracked: Option<&'c ColumnDefinition>,
    label_collations: CollationList<'m>,
    enum_labels: ByteReader<'m>,
    set_labels: ByteReader<'m>,
    charsets: &'c mut CharsetLoader<'s>,
}

/// Either a collation for each column, or a default followed by the exceptions.
struct CollationList<'m> {
    default: Option<usize>,
    rest: ByteReader<'m>,
    index: usize,
}

impl<'m> TableMap<'m> {
    pub fn parse(data: &'m [u8]) -> Result<Self> {
        let mut data = ByteReader(data);
        let (id, _flags) = (data.little_endian(6)?, data.take(2)?);
        let mut name =
            || -> Result<&str> { Ok(str::from_utf8((data.packed_bytes()?, data.byte()?).0)?) };
        let name = TableName::new(name()?, name()?);
        Ok(Self { id, name, columns: data })
    }

    /// With no full metadata, it holds the map against `tracked`, and gives None unless they agree.
    pub fn describe(
        &self,
        tracked: Option<&TableSchema>,
        charsets: &mut CharsetLoader,
    ) -> Result<Option<MappedTable>> {
        let mut data = self.columns;
        let (types, sizes) = (data.packed_bytes()?, ByteReader(data.packed_bytes()?));
        let nullable = data.take(types.len().div_ceil(8))?;
        let mut optional = [ByteReader::default(); 256];
        while let Ok(field) = data.byte() {
            optional[usize::from(field)] = ByteReader(data.packed_bytes()?);
        }
        let list = |field: u8| optional[usize::from(field)];
        let mut names = list(NAMES);
        let collations = |default: u8| CollationList::new(list(default), list(default + 1));
        let mut metadata = ColumnMetadata {
            sizes,
            signs: list(SIGNEDNESS).0,
            numeric_columns: 0,
            collation: None,
            tracked: None,
            text_collations: collations(DEFAULT_COLLATION)?,
            label_collations: collations(DEFAULT_LABEL_COLLATION)?,
            enum_labels: list(ENUM_LABELS),
            set_labels: list(SET_LABELS),
            charsets,
        };
        if names.0.is_empty() {
            return tracked.map_or(Ok(None), |tracked| metadata.compare(types, nullable, tracked));
        }
        let (mut columns, mut sizes) = (Vec::new(), Vec::new());
        for (index, code) in types.iter().enumerate() {
            let name = str::from_utf8(names.packed_bytes()?)?.to_owned();
            let (kind, size) = metadata.kind(*code).with_context(|| format!("column {name}"))?;
            let labels = metadata.labels(&kind).with_context(|| format!("column {name}"))?;
            let collation =
                metadata.collation.take().filter(|_| matches!(kind, ColumnType::Text { .. }));
            columns.push(ColumnDefinition {
                name,
                kind,
                nullable: has_bit(nullable, index),
                labels,
                doubtful_labels: Vec::new(),
                collation,
            });
            sizes.push(size);
        }
        let is_mariadb = metadata.charsets.server.is_mariadb;
        while columns
            .pop_if(|last| is_mariadb && last.name.starts_with(HIDDEN_COLUMN_PREFIX))
            .is_some()
        {}

        ensure!(!columns.is_empty(), "the table has no columns");

        let (mut key, has_prefixes) = (Vec::new(), list(KEY).0.is_empty());
        let mut parts = list(if has_prefixes { KEY_WITH_PREFIXES } else { KEY });
        while !parts.0.is_empty() {
            key.push(
                columns.get(parts.packed_integer()?).context("its key is damaged")?.name.clone(),
            );
            has_prefixes.then(|| parts.packed_integer()).transpose()?;
        }
        let definition = TableDefinition { columns, key, auto_increment: None };
        Ok(Some(MappedTable { definition, sizes, is_logged: true }))
    }
}

impl<'c> ColumnMetadata<'_, 'c, '_> {
    fn compare(
        mut self,
        types: &[u8],
        nullable: &[u8],
        tracked: &'c TableSchema,
    ) -> Result<Option<MappedTable>> {
        let (definition, mut sizes) = (tracked.definition.clone(), Vec::new());
        let may_have_hashes = self.charsets.server.is_mariadb && tracked.may_have_unique_index;
        for (index, code) in types.iter().enumerate() {
            self.tracked = tracked.definition.columns.get(index);
            let (kind, size) = self.kind(*code).with_context(|| format!("column {}", index + 1))?;
            sizes.push(size);
            let agrees = match self.tracked {
                None => may_have_hashes && matches!(kind, ColumnType::Integer { bytes: 8, .. }),
                Some(column) => {
                    kind == column.kind.as_logged() && column.nullable == has_bit(nullable, index)
                }
            };
            if !agrees {
                return Ok(None);
            }
        }
        Ok((sizes.len() >= definition.columns.len()).then_some(MappedTable {
            definition,
            sizes,
            is_logged: false,
        }))
    }

    /// The character set of the next text column.
    fn text_charset(&mut self) -> Result<String> {
        self.collation = match self.text_collations.next()? {
            Some(id) => Some(self.charsets.server.collation(id)?.into()),
            None => self.tracked.and_then(|column| column.collation.clone()),
        };
        Ok(self.collation.as_deref().map_or("binary", charset_of).into())
    }

    fn kind(&mut self, code: u8) -> Result<(ColumnType, usize)> {
        let is_number = matches!(code, 1..=5 | 8 | 9 | 13 | 246);
        // In the list of signs the first bit is a byte's highest.
        let unsigned = match self.tracked.filter(|_| self.signs.is_empty()) {
            Some(column) => matches!(column.kind, ColumnType::Integer { unsigned: true, .. }),
            None => has_bit(self.signs, self.numeric_columns ^ 7),
        };
        self.numeric_columns += usize::from(is_number);
        let integer = |bytes: u8| (ColumnType::Integer { bytes, unsigned }, bytes.into());
        Ok(match code {
            1 => integer(1),
            2 => integer(2),
            9 => integer(3),
            3 => integer(4),
            8 => integer(8),
            4 => (ColumnType::Float, self.sizes.byte()?.into()),
            5 => (ColumnType::Double, self.sizes.byte()?.into()),
            246 => (
                ColumnType::Decimal { precision: self.sizes.byte()?, scale: self.sizes.byte()? },
                0,
            ),
            16 => {
                let bits = self.sizes.byte()?.saturating_add(self.sizes.byte()?.saturating_mul(8));
                (ColumnType::Bit { bits }, bits.div_ceil(8).into())
            }
            13 => (ColumnType::Year, 1),
            10 | 14 => (ColumnType::Date, 3),
            17 => (ColumnType::Timestamp { fraction: self.sizes.byte()? }, 4),
            18 => (ColumnType::Datetime { fraction: self.sizes.byte()? }, 5),
            19 => (ColumnType::Time { fraction: self.sizes.byte()? }, 3),
            245 => (ColumnType::Json, self.sizes.byte()?.into()),
            15 => self
                .sizes
                .little_endian(2)
                .and_then(|bytes| self.short_string_type(StringStorage::Varying, bytes as u32))?,
            254 => self.fixed_string_type()?,
            252 => {
                let size = self.sizes.byte()?;
                let length = !u32::MAX.unbounded_shl(u32::from(size) * 8);
                (
                    ColumnType::string(&self.text_charset()?, StringStorage::Large, length),
                    size.into(),
                )
            }
            // A vector, or geometry.
            242 | 255 => {
                if code == 242 || self.charsets.server.is_mariadb {
                    self.text_collations.next()?;
                }
                (
                    ColumnType::Bytes { form: StringStorage::Large, length: u32::MAX },
                    self.sizes.byte()?.into(),
                )
            }
            _ => bail!("its type, number {code}, cannot be read; `cdc-run check` says more"),
        })
    }

    /// CHAR, BINARY, ENUM or SET.
    fn fixed_string_type(&mut self) -> Result<(ColumnType, usize)> {
        let (code, size) = (self.sizes.byte()?, self.sizes.byte()?);
        if !matches!(code, 247 | 248) {
            // Two more bits of the length are in the code, inverted.
            return self.short_string_type(
                StringStorage::Fixed,
                u32::from(!code & 0x30) << 4 | u32::from(size),
            );
        }
        let charset = match self.label_collations.next()? {
            Some(id) => self.charsets.server.charset(id)?,
            None => self.tracked.and_then(|column| column.kind.charset()).unwrap_or("binary"),
        };
        let charset = charset.into();
        Ok((
            if code == 247 { ColumnType::Enum { charset } } else { ColumnType::Set { charset } },
            size.into(),
        ))
    }

    fn short_string_type(
        &mut self,
        form: StringStorage,
        bytes: u32,
    ) -> Result<(ColumnType, usize)> {
        let charset = &self.text_charset()?;
        let length = bytes / self.charsets.server.char_bytes(charset)?;
        Ok((ColumnType::string(charset, form, length), if bytes > 255 { 2 } else { 1 }))
    }

    fn labels(&mut self, kind: &ColumnType) -> Result<Vec<String>> {
        let (list, charset) = match kind {
            ColumnType::Enum { charset } => (&mut self.enum_labels, self.charsets.get(charset)?),
            ColumnType::Set { charset } => (&mut self.set_labels, self.charsets.get(charset)?),
            _ => return Ok(Vec::new()),
        };
        (0..list.packed_integer()?)
            .map(|_| Ok(charset.decode(list.packed_bytes()?)?.into()))
            .collect()
    }
}

impl<'m> CollationList<'m> {
    fn new(mut with_default: ByteReader<'m>, each: ByteReader<'m>) -> Result<Self> {
        Ok(match with_default.0 {
            [] => Self { default: None, rest: each, index: 0 },
            _ => {
                Self { default: Some(with_default.packed_integer()?), rest: with_default, index: 0 }
            }
        })
    }

    /// Gives None if the map has no such list.
    fn next(&mut self) -> Result<Option<u64>> {
        let (mut exception, index) = (self.rest, self.index);
        self.index += 1;
        match self.default {
            Some(default) if exception.packed_integer().ok() != Some(index) => {
                return Ok(Some(default as u64));
            }
            Some(_) => self.rest = exception,
            None if self.rest.0.is_empty() => return Ok(None),
            None => {}
        }
        Ok(Some(self.rest.packed_integer()? as u64))
    }
}
