//! Rewrites a transaction to its net changes where the keys that a plugin made conflict. Such a key
//! has to be unique only at each commit, so a row can take it before its holder gives it up. The
//! net changes come in an order that upserts and deletes can follow.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::Spool;
use cdc_core::netting::{NetChanges, NettingRules, net_changes};
use cdc_store::PluginState;
use plugin_sdk::{Event, Head, Op, RESYNC, Row, Shape, TableMap, TableName, compact};

/// A longer transaction is netted in parts.
const PART_BYTES: usize = 32 << 20;
/// The entry of `key_holders` that holds its transaction's id. No row's key is empty.
const TRANSACTION_ENTRY: &[u8] = b"";
/// What `key_holders` holds for a key that its only holder has given up.
const VACANT: &[u8] = b"";

pub struct KeyNetter {
    /// The rows that took a key in the latest transaction's earlier parts, by table and key. A key
    /// with no entry has at most one holder.
    pub key_holders: PluginState,
    shapes: TableMap<Shape>,
    part: Option<TransactionPart>,
}

/// The lines since a transaction's first change to a rekeyed table.
struct TransactionPart {
    transaction: String,
    lines: Vec<String>,
    bytes: usize,
    /// For each rekeyed table, the indexes of its changes in `lines`.
    lines_by_table: BTreeMap<TableName, Vec<usize>>,
}

/// A row image, with its key.
type KeyedRow<'a> = (String, Row<'a>);

/// One row's net change, from its first old image to its last new one.
struct NetRow<'a> {
    before: Option<KeyedRow<'a>>,
    after: Option<KeyedRow<'a>>,
    /// The index of its latest event.
    last_event: usize,
    /// Another row took its key in an earlier part, and has overwritten it in the targets.
    displaced: bool,
}

impl KeyNetter {
    pub fn new(key_holders: PluginState) -> Self {
        Self { key_holders, shapes: TableMap::default(), part: None }
    }

    pub fn net_keys(&mut self, events: &mut Spool, rekeyed: &TableMap<()>) -> Result<()> {
        let input = events.take();
        for piece in input.pieces() {
            for line in compact::lines(&piece?) {
                self.add(line, rekeyed, events)?;
            }
        }
        self.end_part(true, events)
    }

    fn add(&mut self, line: &str, rekeyed: &TableMap<()>, out: &mut Spool) -> Result<()> {
        let head = Head::parse(line)?;
        if head.op == Op::Shape {
            self.end_part(true, out)?;
            let event = Event::parse(line)?;
            self.shapes.insert(&event.table_name(), event.shape()?);
            return out.push_shape(&event);
        }
        if rekeyed.get(&head.schema, &head.table).is_some() {
            let transaction = match head.op {
                Op::Read | Op::Truncate => None,
                _ => transaction_id(&Event::parse_checked(line)?)?,
            };
            if self.part.as_ref().map(|part| &part.transaction) != transaction.as_ref() {
                self.end_part(false, out)?;
                let (lines, bytes, lines_by_table) = Default::default();
                self.part = transaction.map(|transaction| TransactionPart {
                    transaction,
                    lines,
                    bytes,
                    lines_by_table,
                });
            }
            if let Some(part) = &mut self.part {
                let name = TableName::new(&head.schema, &head.table);
                part.lines_by_table.entry(name).or_default().push(part.lines.len());
            }
        }
        let Some(part) = &mut self.part else { return out.push_line(line) };
        part.lines.push(line.to_owned());
        part.bytes += line.len();
        if part.bytes > PART_BYTES { self.end_part(true, out) } else { Ok(()) }
    }

    fn end_part(&mut self, may_continue: bool, out: &mut Spool) -> Result<()> {
        let Some(TransactionPart { transaction, mut lines, lines_by_table, .. }) = self.part.take()
        else {
            return Ok(());
        };
        let continues =
            self.key_holders.get(TRANSACTION_ENTRY)?.is_some_and(|id| id == transaction.as_bytes());
        if may_continue && !continues {
            self.key_holders.clear(&[], None);
            self.key_holders.set(TRANSACTION_ENTRY, Some(transaction.as_bytes()));
        }
        for (name, indexes) in &lines_by_table {
            let shape = self.shapes.get(&name.schema, &name.table).context("unknown table")?;
            let events: Vec<Event> = indexes
                .iter()
                .map(|index| Event::parse_checked(&lines[*index]))
                .collect::<Result<_>>()?;
            let rules = EventRules { shape, events: &events };
            let changes = (0..events.len()).map(|index| rules.change(index));
            let NetChanges { mut rows, mut has_conflict } = net_changes(&rules, changes)?;
            let vacated = if may_continue {
                vacated_entries(shape, &rows, &mut self.key_holders)?
            } else {
                Vec::new()
            };
            if continues {
                has_conflict |= mark_displaced(shape, &mut rows, &events, &mut self.key_holders)?;
            }
            if may_continue {
                vacated.iter().for_each(|entry| self.key_holders.set(entry, Some(VACANT)));
                record_new_holders(shape, &rows, &mut self.key_holders)?;
            }
            if has_conflict {
                let rewritten = rewrite_events(shape, rows, &events)?;
                indexes.iter().zip(rewritten).for_each(|(index, text)| lines[*index] = text);
            }
        }
        let mut lines = lines.iter().flat_map(|text| compact::lines(text));
        lines.try_for_each(|line| out.push_line(line))
    }
}

impl NetRow<'_> {
    fn old_key(&self) -> Option<&String> {
        self.before.as_ref().map(|(key, _)| key)
    }

    fn new_key(&self) -> Option<&String> {
        self.after.as_ref().map(|(key, _)| key)
    }

    fn changes_key(&self) -> bool {
        self.old_key() != self.new_key()
    }
}

fn transaction_id(event: &Event) -> Result<Option<String>> {
    Ok(event.source()?.exact("txId").filter(|id| !id.is_null()).map(|id| id.json().to_owned()))
}

fn entry_key(shape: &Shape, key: &str) -> Vec<u8> {
    format!("{}\0{}\0{key}", shape.name.schema, shape.name.table).into()
}

/// Nets one table's events of one part.
struct EventRules<'r, 'a> {
    shape: &'r Shape,
    events: &'r [Event<'a>],
}

impl<'a> EventRules<'_, 'a> {
    /// The event at `index`, as the net change of a row that has no other.
    fn change(&self, index: usize) -> Result<NetRow<'a>> {
        let event = &self.events[index];
        let keyed = |row: Option<&Row<'a>>| {
            let keyed = row.map(|row| self.shape.key_of(row).map(|key| (key, row.clone())));
            keyed.transpose().with_context(|| event.describe())
        };
        // An update with no old image has kept its key.
        let updated = event.after.as_ref().filter(|_| event.op == Op::Update);
        let before = keyed(event.before.as_ref().or(updated))?;
        let row = NetRow {
            before,
            after: keyed(event.after.as_ref())?,
            last_event: index,
            displaced: false,
        };
        ensure!(
            !event.is_presumed() || !row.changes_key(),
            "{} gives up its key, but the log lacks a column that an earlier transform needs to \
             tell whether it held it. Keep the source's key, or do not filter on that column; \
             then {RESYNC}",
            event.describe()
        );
        Ok(row)
    }
}

impl<'a> NettingRules for EventRules<'_, 'a> {
    type Change = NetRow<'a>;

    fn keys<'c>(&self, row: &'c NetRow<'a>) -> [Option<Cow<'c, str>>; 2] {
        [row.old_key(), row.new_key()].map(|key| key.map(Cow::from))
    }

    fn find_row(
        &self,
        rows: &[NetRow<'a>],
        holders: &[usize],
        next: &NetRow<'a>,
    ) -> Result<Option<usize>> {
        Ok(holders.iter().position(|row| {
            let images = rows[*row].after.as_ref().zip(next.before.as_ref());
            self.events[next.last_event].before.is_none()
                || images
                    .is_some_and(|((_, held), (_, old))| may_be_same_row(self.shape, held, old))
        }))
    }

    fn may_hide_holder(&self, net: &NetRow<'a>, _: &NetRow<'a>) -> bool {
        net.changes_key()
    }

    fn merge(&self, net: &mut NetRow<'a>, mut next: NetRow<'a>) {
        if let (Some((_, after)), Some((_, older))) = (&mut next.after, &net.after) {
            after.fill_from(older);
        }
        (net.after, net.last_event) = (next.after, next.last_event);
    }
}

/// Whether the rows agree in every stable column that both carry. If so, either will do.
fn may_be_same_row(shape: &Shape, one: &Row, other: &Row) -> bool {
    let mut compared = shape.columns.iter().filter(|column| !column.volatile && !column.inferred);
    compared.all(|column| match (one.exact(&column.name), other.exact(&column.name)) {
        (Some(one), Some(other)) => {
            one.kind() == other.kind() && one.canonical() == other.canonical()
        }
        _ => true,
    })
}

/// The entries in `key_holders` for the keys that their only holder gives up.
fn vacated_entries(
    shape: &Shape,
    rows: &[NetRow],
    key_holders: &mut PluginState,
) -> Result<Vec<Vec<u8>>> {
    let mut entries = Vec::new();
    for key in rows.iter().filter(|row| row.changes_key()).filter_map(NetRow::old_key) {
        let entry = entry_key(shape, key);
        if key_holders.get(&entry)?.is_none() {
            entries.push(entry);
        }
    }
    Ok(entries)
}

/// Records the rows that took a key. One that takes a vacant key overwrites no other row, so it
/// needs no entry and may give the key up again.
fn record_new_holders(shape: &Shape, rows: &[NetRow], key_holders: &mut PluginState) -> Result<()> {
    for (key, row) in rows.iter().filter(|row| row.changes_key()).flat_map(|row| &row.after) {
        let entry = entry_key(shape, key);
        let is_vacant = key_holders.get(&entry)?.is_some_and(|holder| holder == VACANT);
        key_holders.set(&entry, (!is_vacant).then(|| row.to_json().into_bytes()).as_deref());
    }
    Ok(())
}

/// Marks the rows whose key another row took in an earlier part, and says whether there are any.
fn mark_displaced(
    shape: &Shape,
    rows: &mut [NetRow],
    events: &[Event],
    key_holders: &mut PluginState,
) -> Result<bool> {
    let retaken: HashSet<String> =
        rows.iter().filter(|row| row.changes_key()).filter_map(NetRow::new_key).cloned().collect();
    for row in rows.iter_mut() {
        let Some((key, before)) = &row.before else { continue };
        let entry = entry_key(shape, key);
        let Some(holder) = key_holders.get(&entry)?.filter(|holder| holder != VACANT) else {
            continue;
        };
        row.displaced = !may_be_same_row(shape, &Row::parse(str::from_utf8(&holder)?)?, before);
        if !row.displaced {
            // The row that it may have overwritten has had no event, so it cannot be put back.
            ensure!(
                !row.changes_key() || retaken.contains(key),
                "{} gives up a key that it took earlier in a transaction which is too large to \
                 settle at once. Another row may have had that key all along, and would be lost. \
                 To go on, {RESYNC}",
                events[row.last_event].describe()
            );
            let kept_row = row.after.as_ref().filter(|_| !row.changes_key());
            key_holders
                .set(&entry, kept_row.map(|(_, after)| after.to_json().into_bytes()).as_deref());
        }
    }
    Ok(rows.iter().any(|row| row.displaced))
}

/// The lines that stand in place of each event. A row changes at its last event, but gives up its
/// key just before another row takes it.
fn rewrite_events(shape: &Shape, mut rows: Vec<NetRow>, events: &[Event]) -> Result<Vec<String>> {
    rows.sort_by_key(|row| row.last_event);
    let mut taken_at = HashMap::<String, usize>::new();
    for row in rows.iter().filter(|row| row.changes_key()) {
        if let Some(key) = row.new_key() {
            taken_at.entry(key.clone()).or_insert(row.last_event);
        }
    }
    let mut texts = vec![String::new(); events.len()];
    for row in rows {
        let (event, changes_key) = (&events[row.last_event], row.changes_key());
        let taken_at =
            row.old_key().and_then(|key| taken_at.get(key)).filter(|at| **at < row.last_event);
        let line = |before, after| {
            let mut line = String::new();
            if let Some(net) = event.derive(shape, before, after) {
                net.write_line(&mut line);
            }
            line
        };
        let (mut before, after) = (row.before.map(|(_, row)| row), row.after.map(|(_, row)| row));
        if row.displaced || taken_at.is_some() {
            // The row gives up its key in a later part.
            if !changes_key {
                continue;
            }
            if let Some(absent) = after.as_ref().and_then(|after| shape.first_absent(after)) {
                bail!(
                    "{} gives up a key that another row has taken, and does not carry {}. Drop \
                     that column with the rename plugin, or {RESYNC}",
                    event.describe(),
                    absent.name
                );
            }
            let removal = line(before.take(), None);
            if let Some(at) = taken_at.filter(|_| !row.displaced) {
                texts[*at].insert_str(0, &removal);
            }
        }
        texts[row.last_event] += &line(before, after);
    }
    Ok(texts)
}
