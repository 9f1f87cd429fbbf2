//! Tests that after 100,000 random changes the targets of the orders example equal the same filter
//! and join computed here, with none of the product's code.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::examples::orders;
use crate::support::{Capture, Mysql, OpenSearch, OracleTable, Redo, seed};

const CHANGES: usize = 100_000;
const ORDER_IDS: u32 = 20_000;
const PRODUCT_IDS: u32 = 400;
const CUSTOMERS: [&str; 7] =
    ["bakery", "test rig", "Test kitchen", "l'épicerie", "茶馆 😀", "a\\b \"c\"", "line\nfeed"];

#[derive(Clone)]
struct Order {
    second: u32,
    customer: &'static str,
    /// In hundred-thousandths.
    price: u32,
    product: Option<u32>,
    status: u8,
}

#[derive(Clone)]
struct Product {
    name: String,
    description: Option<String>,
}

trait ModelRow: Clone {
    fn random(rng: &mut Rng) -> Self;
    /// Returns the row with one column changed.
    fn edited(&self, rng: &mut Rng) -> Self;
    /// Formats the row as MySQL shows it.
    fn text(&self, id: u32) -> String;
}

impl ModelRow for Order {
    fn random(rng: &mut Rng) -> Self {
        Self {
            second: rng.u32(..3600),
            customer: rng.choice(CUSTOMERS).unwrap(),
            // Many are right at the filter's bound.
            price: if rng.u8(..4) == 0 {
                rng.u32(999_999..=1_000_001)
            } else {
                rng.u32(..5_000_000)
            },
            product: (rng.u8(..20) > 0).then(|| rng.u32(..PRODUCT_IDS)),
            status: rng.u8(..2),
        }
    }

    fn edited(&self, rng: &mut Rng) -> Self {
        let (old, Self { customer, price, product, .. }) = (self.clone(), Self::random(rng));
        match rng.u8(..4) {
            0 => Self { customer, ..old },
            1 => Self { price, ..old },
            2 => Self { product, ..old },
            _ => Self { status: 1 - old.status, ..old },
        }
    }

    fn text(&self, id: u32) -> String {
        let Self { customer, product, status, .. } = self;
        let product = product.map_or("NULL".into(), |id| id.to_string());
        format!(
            "{id}|2026-03-01 {}.000|{customer}|{}|{product}|{status}",
            self.time(),
            self.price()
        )
    }
}

impl Order {
    fn time(&self) -> String {
        format!("10:{:02}:{:02}", self.second / 60, self.second % 60)
    }

    fn price(&self) -> String {
        format!("{}.{:05}", self.price / 100_000, self.price % 100_000)
    }

    fn passes_filter(&self) -> bool {
        self.price > 1_000_000 && !self.customer.starts_with("test")
    }
}

impl ModelRow for Product {
    fn random(rng: &mut Rng) -> Self {
        let description = rng.bool().then(|| format!("it's size {}", rng.u8(..)));
        Self { name: format!("item {}", rng.u32(..)), description }
    }

    fn edited(&self, rng: &mut Rng) -> Self {
        Self { name: Self::random(rng).name, ..self.clone() }
    }

    fn text(&self, id: u32) -> String {
        format!("{id}|{}|{}", self.name, self.description.as_deref().unwrap_or("NULL"))
    }
}

/// A source table. Each row has its ROWID's slot.
struct TableModel<R> {
    table: OracleTable,
    ids: u32,
    rows: BTreeMap<u32, (u32, R)>,
}

impl<R: ModelRow> TableModel<R> {
    /// Makes an insert, an update, a key change or a delete.
    fn change(&mut self, rng: &mut Rng) -> Redo {
        let (id, other) = (rng.u32(..self.ids), rng.u32(..self.ids));
        let Some((slot, old)) = self.rows.remove(&id) else {
            let (slot, new) =
                self.rows.entry(id).or_insert((rng.u32(..99_999_999), R::random(rng)));
            return self.table.insert(&new.text(id)).at(*slot);
        };
        let new_id = match rng.u8(..10) {
            0..3 => return self.table.delete(&old.text(id)).at(slot),
            3 if !self.rows.contains_key(&other) => other,
            _ => id,
        };
        let (_, new) = self.rows.entry(new_id).or_insert((slot, old.edited(rng)));
        self.table.update(&old.text(id), &new.text(new_id)).at(slot)
    }

    /// An insert that is never committed, and the row that undoes it.
    fn undone_insert(&self, rng: &mut Rng) -> [Redo; 2] {
        let (row, slot) = (R::random(rng).text(self.ids + rng.u32(..1000)), rng.u32(..99_999_999));
        [self.table.insert(&row).at(slot), self.table.delete(&row).at(slot).undoing()]
    }
}

struct ShopModel {
    orders: TableModel<Order>,
    products: TableModel<Product>,
    capture: Capture,
}

impl ShopModel {
    fn generate(seed: u64) -> Self {
        let orders = OracleTable::new(
            "SHOP.ORDERS",
            "ORDER_ID",
            "ORDER_ID NUMBER(9); ORDER_DATE TIMESTAMP(3); CUSTOMER_NAME VARCHAR2(255); \
             PRICE NUMBER(10,5); PRODUCT_ID NUMBER(9); ORDER_STATUS NUMBER(1)",
        );
        let products = OracleTable::new(
            "SHOP.PRODUCTS",
            "ID",
            "ID NUMBER(9); NAME VARCHAR2(255); DESCRIPTION VARCHAR2(512)",
        );
        let mut shop = Self {
            capture: Capture::of(&[&orders, &products]),
            orders: TableModel { table: orders, ids: ORDER_IDS, rows: BTreeMap::new() },
            products: TableModel { table: products, ids: PRODUCT_IDS, rows: BTreeMap::new() },
        };
        let rng = &mut Rng::with_seed(seed);
        for id in 0..PRODUCT_IDS / 2 {
            let (_, product) = shop.products.rows.entry(id).or_insert((id, Product::random(rng)));
            let values =
                json!({ "ID": id, "NAME": product.name, "DESCRIPTION": product.description });
            shop.capture.snapshot(&shop.products.table, &values.to_string());
        }
        let (mut changes, mut truncated) = (0, false);
        while changes < CHANGES {
            changes += shop.transaction(rng);
            if changes > CHANGES / 3 && !std::mem::replace(&mut truncated, true) {
                shop.products.rows.clear();
                shop.capture.commit([shop.products.table.truncate()]);
            }
        }
        shop
    }

    /// Returns how many changes it commits. Another transaction runs beside it, and rolls back.
    fn transaction(&mut self, rng: &mut Rng) -> usize {
        let count = if rng.u16(..2000) == 0 { 3000 } else { rng.usize(1..12) };
        let (xid, rolled_back) = (self.capture.begin(), self.capture.begin());
        let [insert, undo] = self.orders.undone_insert(rng);
        self.capture.add(&rolled_back, insert);
        for _ in 0..count {
            let change =
                if rng.u8(..40) == 0 { self.products.change(rng) } else { self.orders.change(rng) };
            self.capture.add(&xid, change);
            if rng.u8(..50) == 0 {
                let [insert, back_to_savepoint] = self.orders.undone_insert(rng);
                self.capture.add(&xid, insert).add(&xid, back_to_savepoint);
            }
        }
        self.capture.end(&xid, true).add(&rolled_back, undo).end(&rolled_back, false);
        count
    }

    fn check(&self, mysql: &Mysql, search: &OpenSearch) {
        let orders = || self.orders.rows.iter().filter(|(_, (_, order))| order.passes_filter());
        assert!(orders().count() > 5000);
        assert_same(
            &mysql.rows("SELECT * FROM orders ORDER BY 1"),
            orders().map(|(id, (_, row))| row.text(*id)),
        );
        let products = self.products.rows.iter().map(|(id, (_, row))| row.text(*id));
        assert_same(&mysql.rows("SELECT * FROM products ORDER BY 1"), products);

        let joined = orders().map(|(id, (_, order))| {
            let product = order.product.and_then(|id| self.products.rows.get(&id)).map(|(_, row)| row);
            let price = order.price();
            let document = json!({
                "order_id": id,
                "order_date": format!("2026-03-01T{}", order.time()),
                "customer": order.customer,
                "price": price.trim_end_matches('0').trim_end_matches('.').parse::<Value>().unwrap(),
                "product_id": order.product,
                "product_name": product.map(|product| &product.name),
                "product_description": product.and_then(|product| product.description.as_ref()),
            });
            (id.to_string(), document)
        });
        let stored = search.documents("enriched_orders").into_iter();
        let stored: Vec<(String, Value)> =
            stored.map(|(id, json)| (id, json.parse().unwrap())).collect();
        assert_same(&stored, joined.collect::<BTreeMap<_, _>>());
    }
}

/// Shows only the first difference.
#[track_caller]
fn assert_same<T: PartialEq + std::fmt::Debug>(found: &[T], expected: impl IntoIterator<Item = T>) {
    let mut found = found.iter();
    for row in expected {
        assert_eq!(found.next(), Some(&row));
    }
    assert_eq!(found.next(), None);
}

#[test]
fn the_targets_equal_the_join() {
    let (shop, mysql, search) = (ShopModel::generate(seed(1)), Mysql::new(), OpenSearch::new());
    orders(&mysql, &search).run(&shop.capture).succeeds();
    shop.check(&mysql, &search);
}

#[test]
fn the_targets_equal_the_join_after_sigkills() {
    let (shop, mysql, search) = (ShopModel::generate(seed(2)), Mysql::new(), OpenSearch::new());
    let (job, mut rng) = (orders(&mysql, &search), Rng::with_seed(seed(2)));
    let lines: Vec<&str> = shop.capture.text.split_inclusive('\n').collect();
    let reached = || {
        mysql
            .number("SELECT position->>'$.lines' FROM _cdc_run_position WHERE mode = 'replay'")
            .unwrap_or(0)
    };
    // Each run gets only a part of the capture, through a pipe, so that it cannot finish first.
    for part in 1..8 {
        let (mut running, given) = (job.start_piped(), lines.len() * part / 8);
        running.feed(&lines[..given].concat());
        running.until("MySQL has much of the part", |_| {
            reached() as usize >= given - lines.len() / 10
        });
        thread::sleep(Duration::from_millis(rng.u64(..100)));
        running.signal("KILL");
        assert_eq!(running.exit().status, None);
    }
    assert!((reached() as usize) < lines.len());
    let log = job.run(&shop.capture).succeeds().stderr;
    assert!(log.contains("starts from its checkpoint"), "{log}");
    shop.check(&mysql, &search);
}
