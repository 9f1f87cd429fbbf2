//! Works out the schema that an ALTER TABLE leaves.

use plugin_sdk::TableName;
use plugin_sdk::names::same_but_for_case;

use super::draft::Draft;
use crate::schema::{ColumnDefinition, ColumnType, StringStorage, TableSchema};
use crate::server::{Server, charset_of};
use crate::sql::column::{self, ColumnContext, ParsedColumn, Place};
use crate::sql::constraint::{self, NON_COLUMN_KEYWORDS};
use crate::sql::{Tokens, options};

const COLUMN_CLAUSES: [&str; 7] = ["ADD", "DROP", "MODIFY", "CHANGE", "RENAME", "ALTER", "CONVERT"];
/// A statement about partitions has no other clause, and lists their names between commas.
const PARTITION_KEYWORD: &str = "PARTITION";
/// These begin the clauses and table options that change no column.
const PLAIN_CLAUSES: &str = "ALGORITHM LOCK FORCE ENABLE DISABLE WITH WITHOUT DISCARD IMPORT UPGRADE \
    RENAME ALTER DEFAULT CHARACTER CHAR CHARSET COLLATE ENGINE AUTO_INCREMENT COMMENT ROW_FORMAT \
    KEY_BLOCK_SIZE COMPRESSION ENCRYPTION TABLESPACE STATS_PERSISTENT STATS_AUTO_RECALC \
    STATS_SAMPLE_PAGES AVG_ROW_LENGTH MAX_ROWS MIN_ROWS PACK_KEYS CHECKSUM DELAY_KEY_WRITE \
    AUTOEXTEND_SIZE PAGE_COMPRESSED PAGE_COMPRESSION_LEVEL ENCRYPTED";

struct AlterDraft<'d> {
    old: &'d TableSchema,
    new: Draft,
    context: ColumnContext<'d>,
    /// What has become of each old column, in the old order. None for one that was dropped.
    kept: Vec<Option<ColumnDefinition>>,
    /// The columns that are added or moved, in the statement's order. A moved one is in `kept` too.
    placed: Vec<(ColumnDefinition, Option<Place>)>,
    /// The old columns that the statement defines anew.
    redefined: Vec<String>,
    may_change_key: bool,
}

/// Gives None unless every clause is understood.
pub fn schema(
    table: &TableName,
    old: &TableSchema,
    all: Tokens,
    sql_mode: u64,
    server: &Server,
) -> Option<TableSchema> {
    let all = all.before("PARTITION BY").before("REMOVE PARTITIONING").before("ORDER BY");
    (!all.has_any(&["SYSTEM VERSIONING", "CONVERT TABLE", "CONVERT PARTITION"])).then_some(())?;
    if all.has_any(&[PARTITION_KEYWORD]) {
        return Some(old.clone());
    }
    let clauses = || all.items().filter(|clause| !clause.0.is_empty());
    // The table's options hold for all its new columns, wherever they stand.
    let is_option = |clause: &Tokens| {
        !clause.starts_with_any(&COLUMN_CLAUSES) || clause.starts_with_any(&["CONVERT"])
    };
    let table_options: Vec<_> =
        clauses().filter(is_option).flat_map(|clause| clause.0).cloned().collect();
    let mut new = TableSchema { generated: [].into(), ..old.clone() };
    new.definition.auto_increment = None;
    new.collation = options::collation(Tokens(&table_options), Some(&old.collation), server)?;
    if let Some(engine) = options::value(Tokens(&table_options), &["ENGINE"]) {
        new.is_innodb = engine.eq_ignore_ascii_case("InnoDB");
    }
    let collation = new.collation.clone();
    let mut draft = AlterDraft {
        old,
        new: Draft { schema: new, constraints: Vec::new() },
        context: ColumnContext { table, collation: &collation, sql_mode, server },
        kept: old.definition.columns.iter().cloned().map(Some).collect(),
        placed: Vec::new(),
        redefined: Vec::new(),
        may_change_key: false,
    };
    if all.has_any(&["CONVERT TO"]) {
        let mut charsets = clauses().filter(|clause| {
            clause.has_any(&options::CHARSET_KEYWORDS) || clause.has_any(&["COLLATE"])
        });
        let defines_columns = |clause: Tokens| clause.starts_with_any(&["ADD", "MODIFY", "CHANGE"]);
        (charsets.nth(1).is_none() && !clauses().any(defines_columns)).then_some(())?;
        draft
            .kept
            .iter_mut()
            .flatten()
            .try_for_each(|column| convert(column, &collation, server))?;
    }
    clauses().try_for_each(|clause| draft.apply(clause))?;
    draft.finish()
}

impl AlterDraft<'_> {
    fn apply(&mut self, mut clause: Tokens) -> Option<()> {
        match () {
            () if clause.consume("ADD") => self.add(clause),
            () if clause.consume("DROP") => self.drop(clause),
            () if clause.consume("MODIFY") => self.redefine(clause, false),
            () if clause.consume("CHANGE") => self.redefine(clause, true),
            () if clause.consume("RENAME COLUMN") => {
                let Some(index) = self.old_column(&mut clause)? else { return Some(()) };
                clause.consume("TO").then_some(())?;
                self.kept[index].as_mut()?.name = clause.name()?.into();
                Some(())
            }
            () => {
                let mut keywords = PLAIN_CLAUSES.split(' ').chain(["CONVERT"]);
                keywords.any(|keyword| clause.starts_with_any(&[keyword])).then_some(())
            }
        }
    }

    fn add(&mut self, mut clause: Tokens) -> Option<()> {
        clause.consume("COLUMN");
        let may_exist = clause.consume("IF NOT EXISTS");
        let ColumnContext { table, server, .. } = self.context;
        for item in clause.bracketed().unwrap_or(clause).items() {
            if item.starts_with_any(&NON_COLUMN_KEYWORDS) {
                self.new.constraints.push(constraint::parse(
                    item,
                    table,
                    server.ignores_name_case(),
                )?);
                continue;
            }
            let mut column = column::parse(item, self.context)?;
            if may_exist && self.old.definition.position(&column.definition.name).is_some() {
                continue;
            }
            let place = column.place.take();
            self.placed.push((self.new.take(column), place));
        }
        Some(())
    }

    fn drop(&mut self, mut clause: Tokens) -> Option<()> {
        let schema = &mut self.new.schema;
        if !clause.starts_with_any(&NON_COLUMN_KEYWORDS) {
            if let Some(index) = self.old_column(&mut clause)? {
                self.kept[index] = None;
                self.may_change_key = true;
            }
            return Some(());
        }
        let (is_index, is_foreign) =
            (clause.consume_any(&["INDEX", "KEY"]), clause.consume("FOREIGN KEY"));
        let is_any = clause.consume("CONSTRAINT");
        clause.consume("IF EXISTS");
        let name = clause.name()?;
        if name.eq_ignore_ascii_case("PRIMARY") && !is_foreign {
            (schema.has_primary_key, schema.definition.key) = (false, Vec::new());
            self.may_change_key = true;
        }
        self.may_change_key |= is_index || is_any;
        if is_foreign || is_any {
            let keys = &mut schema.foreign_keys;
            match keys
                .iter()
                .position(|key| key.name.as_ref().is_some_and(|own| same_but_for_case(own, name)))
            {
                Some(index) => _ = keys.remove(index),
                None => keys.iter().all(|key| key.name.is_some()).then_some(())?,
            }
        }
        Some(())
    }

    fn redefine(&mut self, mut clause: Tokens, has_new_name: bool) -> Option<()> {
        clause.consume("COLUMN");
        let mut rest = clause;
        let Some(index) = self.old_column(&mut rest)? else { return Some(()) };
        clause.consume("IF EXISTS");
        let mut column: ParsedColumn =
            column::parse(if has_new_name { rest } else { clause }, self.context)?;
        let old = &self.old.definition.columns[index];
        self.redefined.push(old.name.clone());
        self.may_change_key |= column.definition.nullable != old.nullable
            || self.old.definition.key.contains(&old.name);
        let place = column.place.take();
        let definition = self.new.take(column);
        self.placed.extend(place.map(|place| (definition.clone(), Some(place))));
        *self.kept[index].as_mut()? = definition;
        Some(())
    }

    /// The index of the column that comes next, or `Some(None)` after an IF EXISTS that does not hold.
    fn old_column(&self, clause: &mut Tokens) -> Option<Option<usize>> {
        clause.consume("COLUMN");
        let may_lack = clause.consume("IF EXISTS");
        let index = self.old.definition.position(clause.name()?);
        (index.is_some() || may_lack).then_some(index)
    }

    fn finish(self) -> Option<TableSchema> {
        let Self { old, mut new, kept, placed, redefined, may_change_key, .. } = self;
        let new_name =
            |name: &str| Some(kept[old.definition.position(name)?].as_ref()?.name.clone());
        let schema = &mut new.schema;
        for name in schema
            .definition
            .key
            .iter_mut()
            .chain(schema.foreign_keys.iter_mut().flat_map(|key| &mut key.columns))
        {
            *name = new_name(name)?;
        }
        let untouched = |name: &String| new_name(name).filter(|_| !redefined.contains(name));
        let counter = old.definition.auto_increment.as_ref().and_then(untouched);
        schema.definition.auto_increment = schema.definition.auto_increment.take().or(counter);
        for (name, inputs) in &old.generated {
            let inputs = inputs.iter().filter_map(|input| new_name(input)).collect();
            schema.generated.extend(untouched(name).map(|name| (name, inputs)));
        }

        let mut columns: Vec<_> = kept.iter().flatten().cloned().collect();
        for (column, place) in placed {
            let position = |columns: &[ColumnDefinition], name: &str| {
                columns.iter().position(|other| same_but_for_case(&other.name, name))
            };
            if let Some(index) = position(&columns, &column.name) {
                columns.remove(index);
            }
            let index = match place {
                None => columns.len(),
                Some(Place::First) => 0,
                Some(Place::After(name)) => position(&columns, &name)? + 1,
            };
            columns.insert(index, column);
        }
        schema.definition.columns = columns;
        new.finish(may_change_key)
    }
}

/// CONVERT TO CHARACTER SET, which makes a TEXT type larger if its characters would not fit.
fn convert(column: &mut ColumnDefinition, collation: &str, server: &Server) -> Option<()> {
    let to = Some(charset_of(collation)).filter(|to| *to != "binary")?;
    match &mut column.kind {
        ColumnType::Text { charset, form: StringStorage::Large, length } => {
            let characters = u64::from(*length / server.char_bytes(charset).ok()?);
            let bytes = characters * u64::from(server.char_bytes(to).ok()?);
            column.kind = ColumnType::large_string(to, bytes.max(u64::from(*length)));
        }
        ColumnType::Text { charset, .. } => *charset = to.into(),
        // Some versions convert a label's bytes, and some keep them.
        ColumnType::Enum { charset } | ColumnType::Set { charset } => {
            (charset != "binary" && column.labels.iter().all(|label| label.is_ascii()))
                .then_some(())?;
            *charset = to.into();
        }
        _ => {}
    }
    if column.collation.is_some() {
        column.collation = Some(collation.into());
    }
    Some(())
}
