//! Generates a shop's changes, the same in each run, as events and as SQL.

use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;

pub const PRODUCTS: u32 = 1000;
pub const COLUMNS: &str = "(ORDER_ID BIGINT PRIMARY KEY, ORDER_DATE DATETIME, \
    CUSTOMER_NAME VARCHAR(100), PRICE DECIMAL(10,2), PRODUCT_ID INT, ORDER_STATUS VARCHAR(20))";
const STATUSES: [&str; 4] = ["NEW", "PAID", "SHIPPED", "DELIVERED"];
const CHANGES_PER_TRANSACTION: u64 = 5;

#[derive(Clone, Copy)]
pub struct Order {
    pub id: u64,
    pub customer: u32,
    pub cents: u32,
    pub product: u32,
    status: usize,
}

#[derive(Clone, Copy)]
pub struct Change {
    pub before: Option<Order>,
    pub after: Option<Order>,
}

#[derive(Clone, Copy)]
pub enum Mix {
    Inserts,
    /// 60% inserts, 30% updates and 10% deletes, of rows from the whole table.
    Random,
    /// The same shares in each hundred, with the inserts first and the deletes last.
    Rounds,
}

pub fn changes(count: u64, mix: Mix) -> impl Iterator<Item = Change> {
    let (mut random, mut live) = (fastrand::Rng::with_seed(7), Vec::<Order>::new());
    (0..count).map(move |number| {
        let share = match mix {
            Mix::Random if !live.is_empty() => random.u64(..100),
            Mix::Rounds => number % 100,
            _ => 0,
        };
        let (cents, status) = (random.u32(100..20_000), random.usize(..STATUSES.len()));
        if share < 60 {
            // One order in fifty refers to a product that does not exist.
            let (customer, product) = (random.u32(..100_000), random.u32(..PRODUCTS * 51 / 50));
            live.push(Order { id: 10_000 + number, customer, cents, product, status });
            return Change { before: None, after: live.last().copied() };
        }
        let index = random.usize(..live.len());
        if share >= 90 {
            return Change { before: Some(live.swap_remove(index)), after: None };
        }
        let before = live[index];
        live[index] = Order { cents: cents + u32::from(cents == before.cents), status, ..before };
        Change { before: Some(before), after: Some(live[index]) }
    })
}

impl Order {
    /// Each column's name and text, and whether it is a number.
    pub fn fields(&self) -> [(&'static str, String, bool); 6] {
        let Self { id, customer, cents, product, status } = *self;
        let (day, hour, minute) = (id % 28 + 1, id % 24, id % 60);
        let price = format!("{}.{:02}", cents / 100, cents % 100);
        [
            ("ORDER_ID", id.to_string(), true),
            ("ORDER_DATE", format!("2026-07-{day:02}T{hour:02}:{minute:02}:00"), false),
            (
                "CUSTOMER_NAME",
                format!("{} {customer}", if self.is_test() { "test" } else { "customer" }),
                false,
            ),
            ("PRICE", price.trim_end_matches('0').trim_end_matches('.').into(), true),
            ("PRODUCT_ID", product.to_string(), true),
            ("ORDER_STATUS", STATUSES[status].into(), false),
        ]
    }

    pub fn is_test(&self) -> bool {
        self.customer.is_multiple_of(50)
    }

    /// Formats the order for a VALUES list.
    pub fn sql(&self) -> String {
        let literal = |(_, text, is_number)| if is_number { text } else { format!("'{text}'") };
        format!("({})", self.fields().map(literal).join(","))
    }
}

/// Formats the order as a JSON object.
impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (name, text, is_number)) in self.fields().into_iter().enumerate() {
            let (before, quote) =
                (if index == 0 { '{' } else { ',' }, if is_number { "" } else { "\"" });
            write!(f, "{before}\"{name}\":{quote}{text}{quote}")?;
        }
        f.write_char('}')
    }
}

impl Change {
    pub fn order(&self) -> Option<Order> {
        self.after.or(self.before)
    }

    pub fn images(&self) -> [Option<String>; 2] {
        [self.before, self.after].map(|order| order.map(|order| order.to_string()))
    }
}

pub fn product(id: u32) -> [String; 2] {
    [format!("product {id}"), format!("What there is to say of product {id}")]
}

/// A file of events as Debezium writes them for Oracle, with no schemas.
pub struct EventFile {
    file: BufWriter<File>,
    count: u64,
}

impl EventFile {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self { file: BufWriter::new(File::create(path)?), count: 0 })
    }

    pub fn add(&mut self, table: &str, images: [Option<String>; 2]) -> Result<()> {
        let op = match images {
            [None, _] => 'c',
            [_, None] => 'd',
            _ => 'u',
        };
        let [before, after] = images.map(|image| image.unwrap_or_else(|| "null".into()));
        let (transaction, scn) =
            (self.count / CHANGES_PER_TRANSACTION, 46_495_572_789 + self.count);
        let millis = 1_785_000_000_000 + transaction;
        self.count += 1;
        Ok(writeln!(
            self.file,
            r#"{{"before":{before},"after":{after},"source":{{"connector":"oracle","name":"shop","ts_ms":{millis},"snapshot":"false","db":"XE","schema":"SHOP","table":"{table}","txId":"{transaction:016x}","scn":"{scn}","commit_scn":"{scn}"}},"op":"{op}","ts_ms":{millis}}}"#
        )?)
    }

    pub fn add_products(&mut self) -> Result<()> {
        (0..PRODUCTS).try_for_each(|id| {
            let [name, description] = product(id);
            let row = format!(r#"{{"ID":{id},"NAME":"{name}","DESCRIPTION":"{description}"}}"#);
            self.add("PRODUCTS", [None, Some(row)])
        })
    }

    /// Adds the last changes, and syncs the file so that the disk is not busy during a run.
    pub fn end_with(mut self, changes: impl IntoIterator<Item = Change>) -> Result<()> {
        changes.into_iter().try_for_each(|change| self.add("ORDERS", change.images()))?;
        Ok(self.file.into_inner()?.sync_all()?)
    }
}

/// A source that reads `events.jsonl`.
pub const SOURCE: &str = "[source]\ntype = 'file'\npath = 'events.jsonl'\n\
    keys = { 'orders*' = ['ORDER_ID'], 'product*' = ['ID'] }\n";
pub const DISCARD: &str = "[[sink]]\ntype = 'discard'\n";
pub const RENAME: &str =
    "[[transform]]\nplugin = 'rename'\nconfig.columns.CUSTOMER_NAME = 'CUSTOMER'\n";

/// A transform that does twenty long divisions for each order, and passes all.
pub fn slow_filter() -> String {
    let terms = Vec::from_iter((0..20).map(|index| format!("PRICE / (PRODUCT_ID + {index}.7)")));
    format!("[[transform]]\nplugin = 'filter'\nconfig.where = '{} > 0'\n", terms.join(" + "))
}
