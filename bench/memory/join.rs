//! Measures the peak memory of `enrich` with many rows, and with many orders of one product.

use std::io::{BufWriter, Write};
use std::process::ChildStdin;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::compare_with_a_tenth;
use crate::capture::{REPLAYED_SOURCE, row, table};
use crate::process::{ResourceUsage, command, folder, measure_with};

const JOIN: &str = "[[transform]]\nplugin = 'enrich'\n\
    config = { table = 'orders', with = 'products', on = { PRODUCT_ID = 'ID' }, columns = { P = 'NAME' } }\n\
    [[sink]]\ntype = 'discard'\ntables = ['orders']\n";

pub fn many_orders(orders: u64) -> Result<()> {
    compare_with_a_tenth("A join", orders, |orders| peak(orders, orders.div_ceil(100)))
}

pub fn fan_out(orders: u64) -> Result<()> {
    compare_with_a_tenth("One product renamed", orders, |orders| peak(orders, 1))
}

/// Loads both tables, and then renames the first product.
fn peak(orders: u64, products: u64) -> Result<f64> {
    let folder = folder()?;
    fs::write(folder.path().join("job.toml"), format!("{REPLAYED_SOURCE}{JOIN}"))?;
    let feed = move |pipe: ChildStdin| {
        let mut pipe = BufWriter::with_capacity(1 << 20, pipe);
        let tables = [
            table("ORDERS", &["ID", "PRODUCT_ID", "CUSTOMER"]),
            table("PRODUCTS", &["ID", "NAME"]),
        ];
        let product = |id, name| row("PRODUCTS", format_args!(r#""ID":{id},"NAME":"{name} {id}""#));
        let order = |id: u64| {
            let product = id % products;
            row(
                "ORDERS",
                format_args!(r#""ID":{id},"PRODUCT_ID":{product},"CUSTOMER":"customer {id:040}""#),
            )
        };
        let rows = (0..products).map(|id| product(id, "product")).chain((0..orders).map(order));
        tables
            .into_iter()
            .chain(rows)
            .chain([product(0, "renamed")])
            .try_for_each(|line| writeln!(pipe, "{line}"))
    };
    let mut command = command(folder.path(), &["--replay", "/dev/stdin"]);
    let ResourceUsage { megabytes, log, .. } = measure_with(&mut command, |child| {
        child.stdin.take().map(|pipe| drop(thread::spawn(move || feed(pipe)))).context("no pipe")
    })?;
    let changes = orders + orders.div_ceil(products);
    ensure!(
        log.contains(&format!("took {changes} changes")),
        "not all rows were delivered:\n{log}"
    );
    Ok(megabytes)
}
