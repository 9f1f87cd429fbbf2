//! Gives rows a new key: some of their columns, or a new column made from a template.

use plugin_sdk::{
    Column, Context, Result, Row, RowContext, RowTransform, Setup, Shape, TableMap, Type, bail,
    ensure,
};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    #[serde(default)]
    columns: Vec<String>,
    template: Option<String>,
    into: Option<String>,
}

struct ExtractId {
    columns: Vec<String>,
    template: Option<Template>,
    /// The exact names of `columns` in each table.
    key_columns: TableMap<Vec<String>>,
}

struct Template {
    /// The text before each column, and then the text after the last.
    literals: Vec<String>,
    /// It is never freed, so that rows can borrow it.
    into: &'static str,
}

impl RowTransform for ExtractId {
    type Config = Config;

    fn new(config: Config, _: &Setup) -> Result<Self> {
        let (columns, template) = match config {
            Config { columns, template: None, into: None } => (columns, None),
            Config { columns, template: Some(template), into } if columns.is_empty() => {
                let (columns, literals) = parse(&template)?;
                (columns, Some(Template { literals, into: into.map_or("id", |name| name.leak()) }))
            }
            _ => bail!("give either `columns`, or `template` and `into`"),
        };
        ensure!(!columns.is_empty(), "name a column in `columns`, or as {{column}} in `template`");
        Ok(Self { columns, template, key_columns: TableMap::default() })
    }

    fn shape(&mut self, shape: &mut Shape) -> Result<()> {
        let key_columns =
            self.columns.iter().map(|name| Ok(shape.stable_column(name)?.name.clone()));
        let key_columns = key_columns.collect::<Result<_>>()?;
        let old_key = std::mem::replace(&mut shape.key, key_columns);
        // With more columns, two rows' values could concatenate to the same text.
        shape.keys_stay_apart = old_key.len() == 1 && old_key == shape.key;
        self.key_columns.insert(&shape.name, shape.key.clone());
        if let Some(Template { into, literals }) = &self.template {
            let free = shape.find(into)?.is_none();
            ensure!(free, "{} already has a column {into}; choose another `into`", shape.name);
            let (mut column, parts) = (Column::new(into, Type::Text), &shape.key);
            column.set_made_by(
                &format!("{parts:?} in {literals:?}"),
                parts.iter().filter_map(|name| shape.exact(name)),
            );
            shape.columns.push(column);
            shape.key = vec![(*into).to_owned()];
        }
        for column in shape.columns.iter_mut().filter(|column| shape.key.contains(&column.name)) {
            column.nullable = false;
        }
        Ok(())
    }

    fn row<'a>(&mut self, mut row: Row<'a>, context: &RowContext) -> Result<Option<Row<'a>>> {
        let table = &context.table().name;
        let columns = self.key_columns.get(&table.schema, &table.table).context("unknown table")?;
        let mut id = String::with_capacity(if self.template.is_some() { 64 } else { 0 });
        for (index, name) in columns.iter().enumerate() {
            let part = row.require(name)?;
            ensure!(
                !part.is_null(),
                "{name} is null, so the row has no id; filter such rows out first"
            );
            if let Some(Template { literals, .. }) = &self.template {
                id.extend([&*literals[index], &part.canonical()]);
            }
        }
        if let Some(Template { literals, into }) = &self.template {
            id += &literals[columns.len()];
            row.set_borrowed(into, id);
        }
        Ok(Some(row))
    }
}

/// Splits `{region}-{id}` into its columns and the literal text around them.
fn parse(template: &str) -> Result<(Vec<String>, Vec<String>)> {
    let (mut columns, mut literals, mut rest) = (Vec::new(), Vec::new(), template);
    while let Some((text, tail)) = rest.split_once('{') {
        let (column, tail) = tail.split_once('}').context("`template` has a { with no }")?;
        literals.push(text.to_owned());
        columns.push(column.trim().to_owned());
        rest = tail;
    }
    literals.push(rest.to_owned());
    ensure!(!literals.concat().contains('}'), "`template` has a }} with no {{");
    Ok((columns, literals))
}

plugin_sdk::export_rows!(ExtractId);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
