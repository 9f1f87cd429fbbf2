//! A key that a plugin made need be unique only at each commit, so within a transaction a row can
//! take it before its holder gives it up. This rewrites such a transaction to its net changes, in
//! an order that upserts and deletes can follow.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::Spool;
use cdc_store::PluginState;
use plugin_sdk::{Event, Head, Op, RESYNC, Row, Shape, TableMap, TableName, compact};

/// A longer transaction is settled in parts.
const PART_BYTES: usize = 32 << 20;
/// Where `taken` holds the id of its transaction. No row's key is empty.
const TRANSACTION: &[u8] = b"";
/// What `taken` holds for a key that its only holder has given up.
const VACANT: &[u8] = b"";

pub struct Settler {
    /// The rows that took a key in the latest transaction's earlier parts, by table and key. A key
    /// with no entry has at most one holder.
    pub taken: PluginState,
    shapes: TableMap<Shape>,
    part: Option<Part>,
}

/// The lines since a transaction's first change to a rekeyed table.
struct Part {
    transaction: String,
    lines: Vec<String>,
    bytes: usize,
    /// The places in `lines` of each rekeyed table's changes.
    places: BTreeMap<TableName, Vec<usize>>,
}

/// An image, with its key.
type Keyed<'a> = (String, Row<'a>);

/// One row, from how it began to how it ended.
struct Net<'a> {
    before: Option<Keyed<'a>>,
    after: Option<Keyed<'a>>,
    /// The index of its latest event.
    last: usize,
    /// Another row took its key in an earlier part, and has overwritten it in the targets.
    displaced: bool,
}

impl Settler {
    pub fn new(taken: PluginState) -> Self {
        Self { taken, shapes: TableMap::default(), part: None }
    }

    pub fn settle(&mut self, events: &mut Spool, rekeyed: &TableMap<()>) -> Result<()> {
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
                _ => transaction_of(&Event::parse_checked(line)?)?,
            };
            if self.part.as_ref().map(|part| &part.transaction) != transaction.as_ref() {
                self.end_part(false, out)?;
                let (lines, bytes, places) = Default::default();
                self.part =
                    transaction.map(|transaction| Part { transaction, lines, bytes, places });
            }
            if let Some(part) = &mut self.part {
                let name = TableName::new(&head.schema, &head.table);
                part.places.entry(name).or_default().push(part.lines.len());
            }
        }
        let Some(part) = &mut self.part else { return out.push_line(line) };
        part.lines.push(line.to_owned());
        part.bytes += line.len();
        if part.bytes > PART_BYTES { self.end_part(true, out) } else { Ok(()) }
    }

    fn end_part(&mut self, may_go_on: bool, out: &mut Spool) -> Result<()> {
        let Some(Part { transaction, mut lines, places, .. }) = self.part.take() else {
            return Ok(());
        };
        let goes_on = self.taken.get(TRANSACTION)?.is_some_and(|id| id == transaction.as_bytes());
        if may_go_on && !goes_on {
            self.taken.clear(Vec::new(), None);
            self.taken.write(vec![(TRANSACTION.into(), Some(transaction.into_bytes()))]);
        }
        for (name, places) in &places {
            let shape = self.shapes.get(&name.schema, &name.table).context("unknown table")?;
            let events: Vec<Event> = places
                .iter()
                .map(|place| Event::parse_checked(&lines[*place]))
                .collect::<Result<_>>()?;
            let (mut rows, mut clashed) = net_rows(shape, &events)?;
            let vacated =
                if may_go_on { vacated(shape, &rows, &mut self.taken)? } else { Vec::new() };
            if goes_on {
                clashed |= find_displaced(shape, &mut rows, &events, &mut self.taken)?;
            }
            if may_go_on {
                self.taken
                    .write(vacated.into_iter().map(|entry| (entry, Some(VACANT.into()))).collect());
                note_takers(shape, &rows, &mut self.taken)?;
            }
            if clashed {
                let rewritten = in_order(shape, rows, &events)?;
                places.iter().zip(rewritten).for_each(|(place, text)| lines[*place] = text);
            }
        }
        let mut lines = lines.iter().flat_map(|text| compact::lines(text));
        lines.try_for_each(|line| out.push_line(line))
    }
}

impl Net<'_> {
    fn old_key(&self) -> Option<&String> {
        self.before.as_ref().map(|(key, _)| key)
    }

    fn new_key(&self) -> Option<&String> {
        self.after.as_ref().map(|(key, _)| key)
    }

    fn moves(&self) -> bool {
        self.old_key() != self.new_key()
    }
}

fn transaction_of(event: &Event) -> Result<Option<String>> {
    Ok(event.source()?.exact("txId").filter(|id| !id.is_null()).map(|id| id.json().to_owned()))
}

fn entry_key(shape: &Shape, key: &str) -> Vec<u8> {
    format!("{}\0{}\0{key}", shape.name.schema, shape.name.table).into()
}

/// Also says whether any key may have had two holders.
fn net_rows<'a>(shape: &Shape, events: &[Event<'a>]) -> Result<(Vec<Net<'a>>, bool)> {
    let (mut rows, mut clashed) = (Vec::<Net>::new(), false);
    let mut holders = HashMap::<String, Vec<usize>>::new();
    for (last, event) in events.iter().enumerate() {
        let keyed = |row: &Row<'a>| shape.key_of(row).map(|key| (key, row.clone()));
        let unmoved = event.after.as_ref().filter(|_| event.op == Op::Update);
        let before = event.before.as_ref().or(unmoved);
        let images = before
            .map(keyed)
            .transpose()
            .and_then(|before| Ok((before, event.after.as_ref().map(keyed).transpose()?)));
        let (before, after) = images.with_context(|| event.describe())?;
        let mut row = Net { before, after, last, displaced: false };
        ensure!(
            !event.is_presumed() || !row.moves(),
            "{} gives up its key, but the log lacks a column that an earlier transform needs to \
             tell whether it held it. Keep the source's key, or do not filter on that column; \
             then {RESYNC}",
            event.describe()
        );

        let mut index = rows.len();
        if let Some((key, found)) = &row.before
            && let Some(holders) = holders.get_mut(key).filter(|holders| !holders.is_empty())
        {
            let is_own = |index: &usize| {
                let left = rows[*index].after.as_ref();
                event.before.is_none() || left.is_some_and(|(_, left)| same(shape, left, found))
            };
            let own = holders.iter().position(is_own).map(|place| holders.remove(place));
            // A row that holds a key only for a while may have hidden its lasting holder.
            clashed |= own.is_none_or(|own| rows[own].moves() && row.moves());
            index = own.unwrap_or(index);
        }
        if let Some(key) = row.new_key() {
            let holders = holders.entry(key.clone()).or_default();
            clashed |= !holders.is_empty();
            holders.push(index);
        }
        match rows.get_mut(index) {
            Some(earlier) => {
                if let (Some((_, after)), Some((_, older))) = (&mut row.after, &earlier.after) {
                    after.fill_from(older);
                }
                (earlier.after, earlier.last) = (row.after, last);
            }
            None => rows.push(row),
        }
    }
    Ok((rows, clashed))
}

/// Of two rows that are the same in all that is known of both, either will do.
fn same(shape: &Shape, one: &Row, other: &Row) -> bool {
    let mut telling = shape.columns.iter().filter(|column| !column.volatile && !column.inferred);
    telling.all(|column| match (one.exact(&column.name), other.exact(&column.name)) {
        (Some(one), Some(other)) => {
            one.kind() == other.kind() && one.canonical() == other.canonical()
        }
        _ => true,
    })
}

/// The entries of the keys whose only holder gives them up.
fn vacated(shape: &Shape, rows: &[Net], taken: &mut PluginState) -> Result<Vec<Vec<u8>>> {
    let mut entries = Vec::new();
    for key in rows.iter().filter(|row| row.moves()).filter_map(Net::old_key) {
        let entry = entry_key(shape, key);
        if taken.get(&entry)?.is_none() {
            entries.push(entry);
        }
    }
    Ok(entries)
}

/// A row that takes a vacant key overwrites no other, and so may give it up again.
fn note_takers(shape: &Shape, rows: &[Net], taken: &mut PluginState) -> Result<()> {
    for (key, row) in rows.iter().filter(|row| row.moves()).flat_map(|row| &row.after) {
        let entry = entry_key(shape, key);
        let is_vacant = taken.get(&entry)?.is_some_and(|taker| taker == VACANT);
        taken.write(vec![(entry, (!is_vacant).then(|| row.to_json().into()))]);
    }
    Ok(())
}

fn find_displaced(
    shape: &Shape,
    rows: &mut [Net],
    events: &[Event],
    taken: &mut PluginState,
) -> Result<bool> {
    let retaken: HashSet<String> =
        rows.iter().filter(|row| row.moves()).filter_map(Net::new_key).cloned().collect();
    for row in rows.iter_mut() {
        let Some((key, before)) = &row.before else { continue };
        let entry = entry_key(shape, key);
        let Some(taker) = taken.get(&entry)?.filter(|taker| taker != VACANT) else { continue };
        row.displaced = !same(shape, &Row::parse(str::from_utf8(&taker)?)?, before);
        if !row.displaced {
            // The row that it may have overwritten has had no event, so it cannot be put back.
            ensure!(
                !row.moves() || retaken.contains(key),
                "{} gives up a key that it took earlier in a transaction which is too large to \
                 settle at once. Another row may have had that key all along, and would be lost. \
                 To go on, {RESYNC}",
                events[row.last].describe()
            );
            let stays = row.after.as_ref().filter(|_| !row.moves());
            taken.write(vec![(entry, stays.map(|(_, after)| after.to_json().into()))]);
        }
    }
    Ok(rows.iter().any(|row| row.displaced))
}

/// The lines that stand in place of each event. A row changes at its last event, but gives up its
/// key just before another row takes it.
fn in_order(shape: &Shape, mut rows: Vec<Net>, events: &[Event]) -> Result<Vec<String>> {
    rows.sort_by_key(|row| row.last);
    let mut taken_at = HashMap::<String, usize>::new();
    for row in rows.iter().filter(|row| row.moves()) {
        if let Some(key) = row.new_key() {
            taken_at.entry(key.clone()).or_insert(row.last);
        }
    }
    let mut texts = vec![String::new(); events.len()];
    for row in rows {
        let (event, moves) = (&events[row.last], row.moves());
        let taken_at = row.old_key().and_then(|key| taken_at.get(key)).filter(|at| **at < row.last);
        let line = |before, after| {
            let mut line = String::new();
            if let Some(net) = event.derive(shape, before, after) {
                net.write_line(&mut line);
            }
            line
        };
        let (mut before, after) = (row.before.map(|(_, row)| row), row.after.map(|(_, row)| row));
        if row.displaced || taken_at.is_some() {
            // It has yet to give up its key, which it does in a later part.
            if !moves {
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
        texts[row.last] += &line(before, after);
    }
    Ok(texts)
}
