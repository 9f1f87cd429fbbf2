//! Runs sessions that change the shop's source tables at random until they are dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;

use super::{Mysql, MysqlSource};

pub struct Writers {
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Writers {
    /// `sizes` are the numbers of orders and of products.
    pub fn start(source: &MysqlSource, count: usize, sizes: (u32, u32), rng: &mut Rng) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let start = |_| {
            let (url, rng, is_over) =
                (source.server.url("root") + "/shop", rng.fork(), is_over.clone());
            thread::spawn(move || write(&url, sizes, rng, &is_over))
        };
        Self { threads: (0..count).map(start).collect(), is_over }
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// Writes random transactions, and reconnects after a deadlock or a restart.
fn write(url: &str, sizes: (u32, u32), mut rng: Rng, is_over: &AtomicBool) {
    while !is_over.load(Relaxed) {
        let mut session = Mysql::connect(url);
        while let Some(connection) = session.as_ref().ok().filter(|_| !is_over.load(Relaxed)) {
            let changes: Vec<_> = (0..rng.usize(1..5)).map(|_| change(sizes, &mut rng)).collect();
            let ending = if rng.u8(..10) == 0 { "ROLLBACK" } else { "COMMIT" };
            if let Err(error) =
                connection.try_run(&format!("BEGIN; {}; {ending}", changes.join("; ")))
            {
                session = Err(error);
            }
            thread::sleep(Duration::from_millis(rng.u64(..24)));
        }
        thread::sleep(Duration::from_millis(50));
    }
}

fn change((orders, products): (u32, u32), rng: &mut Rng) -> String {
    let (order, product) = (rng.u32(..orders), rng.u32(..products));
    let (price, other) = (f64::from(rng.u16(..5000)) / 100.0, rng.u32(..products));
    match rng.u8(..12) {
        0 => format!("REPLACE orders (id, product, price) VALUES ({order}, {product}, {price})"),
        1 => format!("DELETE FROM orders WHERE id BETWEEN {order} AND {order} + 2"),
        2 => format!("UPDATE orders SET price = {price} WHERE id BETWEEN {order} AND {order} + 20"),
        3 => format!("UPDATE orders SET product = {product} WHERE id = {order}"),
        4 => format!("UPDATE IGNORE orders SET id = {} WHERE id = {order}", rng.u32(..orders)),
        5 => format!("UPDATE products SET name = 'n{order}' WHERE id = {product}"),
        6 => format!("UPDATE IGNORE products SET id = {other} WHERE id = {product}"),
        7 => format!("REPLACE products (id, name, sku) VALUES ({product}, 'r{order}', {other})"),
        8 => format!("DELETE FROM products WHERE id = {product}"),
        9 => format!("INSERT visits VALUES ({product}, 0), ({product}, 0)"),
        10 => format!("UPDATE visits SET n = n + 1 WHERE product = {product} LIMIT 1"),
        _ => format!("DELETE FROM visits WHERE product = {product} LIMIT 1"),
    }
}
