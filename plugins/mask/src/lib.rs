//! Redacts columns, or replaces them with a keyed hash.

use hmac::{Hmac, KeyInit, Mac};
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{
    Column, Context, Event, Moment, Result, Row, RowContext, RowTransform, Setup, Shape, TableMap,
    Type, Value, bail, ensure,
};
use serde::Deserialize;
use serde::de::IgnoredAny;
use sha2::Sha256;

const HASH_CHARS: u32 = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    #[serde(default)]
    redact: Vec<String>,
    with: Option<String>,
    #[serde(default)]
    hash: Vec<String>,
    key: Option<HashKey>,
}

/// Accepts any type, because serde's error for a wrong one would quote the secret.
#[derive(Deserialize)]
#[serde(untagged)]
enum HashKey {
    Text(String),
    Other(IgnoredAny),
}

struct Mask {
    config: Config,
    hasher: Hmac<Sha256>,
    /// Each table's masked columns as they come in, with what replaces them; `None` for the hash.
    tables: TableMap<Vec<(Column, Option<Value<'static>>)>>,
}

impl RowTransform for Mask {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        ensure!(config.names().next().is_some(), "name columns in `redact` or `hash`");
        config.names().try_for_each(|name| setup.declare_masked(name))?;
        let key = if let Some(HashKey::Text(key)) = &config.key { key.as_bytes() } else { &[] };
        ensure!(
            config.hash.is_empty() || !key.is_empty(),
            "`hash` needs a secret `key` in quotes, such as \"${{MASK_KEY}}\"; with none, anyone \
             could hash guesses"
        );
        let hasher = Hmac::new_from_slice(key).ok().context("`key` cannot be used")?;
        Ok(Self { config, hasher, tables: TableMap::default() })
    }

    fn shape(&mut self, shape: &mut Shape) -> Result<()> {
        let (mut masked, text) =
            (Vec::<(Column, _)>::new(), self.config.with.as_deref().unwrap_or("***"));
        for (index, name) in self.config.names().enumerate() {
            let Some(input) = shape.find(name)?.cloned() else { continue };
            ensure!(
                masked.iter().all(|(earlier, _)| earlier.name != input.name),
                "`{name}` is named twice"
            );
            let is_hashed = index >= self.config.redact.len();
            ensure!(
                is_hashed || !shape.key.contains(&input.name),
                "`{name}` is in the key of {}, whose rows would all become one; hash it instead",
                shape.name
            );
            let mut column = input.clone();
            (column.padded, column.untyped, column.members) = (false, false, Vec::new());
            let replacement = if is_hashed {
                (column.kind, column.precision, column.scale) = (Type::Text, None, None);
                column.length = Some(HASH_CHARS);
                None
            } else if column.kind == Type::Text {
                column.length = column.length.map(|length| length.max(text.chars().count() as u32));
                Some(Value::from(text))
            } else {
                column.nullable = true;
                Some(Value::NULL)
            };
            let method = match &replacement {
                Some(value) => value.json().to_owned(),
                // This tells keys apart, and reveals no more about one than any hashed value does.
                None => format!("hash {:.8}", self.hash(&"".into(), &column)?.text()),
            };
            column.set_made_by(&method, [&input]);
            shape.set_column(column)?;
            masked.push((input, replacement));
        }
        for column in shape
            .columns
            .iter()
            .filter(|column| masked.iter().all(|(other, _)| other.name != column.name))
        {
            if let Some(name) = self.config.names().find(|name| has_member(column, name)) {
                bail!(
                    "`{name}` is also within {} of {}, and would go out unmasked there; put mask before nest",
                    column.name,
                    shape.name
                );
            }
        }
        self.tables.insert(&shape.name, masked);
        Ok(())
    }

    fn row<'a>(&mut self, mut row: Row<'a>, context: &RowContext) -> Result<Option<Row<'a>>> {
        self.mask(&mut row, context.table())?;
        Ok(Some(row))
    }

    fn truncate(&mut self, event: &mut Event, input: &Shape) -> Result<()> {
        let Some(mut scope) = event.scope()?.map(Row::into_owned) else { return Ok(()) };
        for name in &self.config.redact {
            let is_lost = scope.value(name).is_some();
            ensure!(
                !is_lost,
                "only rows with some {name} were truncated; hash that column instead"
            );
        }
        self.mask(&mut scope, input)?;
        event.set_scope(&scope);
        Ok(())
    }
}

impl Mask {
    fn mask(&self, row: &mut Row, table: &Shape) -> Result<()> {
        let masked =
            self.tables.get(&table.name.schema, &table.name.table).context("unknown table")?;
        for (column, replacement) in masked {
            let Some(value) = row.exact(&column.name).filter(|value| !value.is_null()) else {
                continue;
            };
            let new = replacement.clone().map_or_else(|| self.hash(value, column), Ok)?;
            row.set_exact(&column.name, new);
        }
        Ok(())
    }

    /// Values that would match in a join get the same hash.
    fn hash(&self, value: &Value, column: &Column) -> Result<Value<'static>> {
        let text = match column.kind {
            Type::Timestamp => {
                value.get::<Moment>()?.in_zone(plugin_sdk::Zone::Utc)?.to_string().into()
            }
            _ => value.canonical(),
        };
        let text = if column.padded { text.trim_end_matches(' ') } else { &text };
        Ok(hex::encode(self.hasher.clone().chain_update(text).finalize().into_bytes()).into())
    }
}

fn has_member(column: &Column, name: &str) -> bool {
    column
        .members
        .iter()
        .any(|member| same_but_for_case(&member.name, name) || has_member(member, name))
}

impl Config {
    /// The names of all masked columns, with the redacted ones first.
    fn names(&self) -> impl Iterator<Item = &String> {
        self.redact.iter().chain(&self.hash)
    }
}

plugin_sdk::export_rows!(Mask);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
