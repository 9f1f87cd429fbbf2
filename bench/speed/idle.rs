//! Measures the processor time of a pipeline from MySQL to MySQL that has nothing to do.

use std::fs::{self, File};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::mysql::Mysql;
use crate::orders::{COLUMNS, RENAME};
use crate::process::{Background, command, folder, fresh_command, measure};

pub fn run(seconds: u64) -> Result<()> {
    let (folder, server) = (folder()?, Mysql::start()?);
    server.query(&format!("CREATE DATABASE shop; CREATE TABLE shop.orders {COLUMNS}"))?;
    let url = server.url();
    let pipeline = format!(
        "[source]\ntype = 'mysql'\nurl = '{url}'\ntables = ['shop.orders']\n{RENAME}\
         [[sink]]\ntype = 'mysql'\nurl = '{url}/copy'\n"
    );
    measure(&mut fresh_command(folder.path(), &pipeline)?)?;
    let log = File::create(folder.path().join("log"))?;
    let mut child = Background(command(folder.path(), &[]).stderr(log).spawn()?);
    server.query("INSERT INTO shop.orders (ORDER_ID) VALUES (1)")?;
    server.wait_for("SELECT COUNT(*) FROM copy.orders", "1")?;
    let before = cpu_nanos(child.0.id())?;
    thread::sleep(Duration::from_secs(seconds));
    ensure!(child.0.try_wait()?.is_none(), "the pipeline has ended");
    let share = (cpu_nanos(child.0.id())? - before) / (seconds as f64 * 1e9);
    println!("Idle: {:.3}% of one core", share * 100.0);
    Ok(())
}

fn cpu_nanos(process: u32) -> Result<f64> {
    let of_thread = |thread: std::io::Result<fs::DirEntry>| {
        let figures = fs::read_to_string(thread?.path().join("schedstat"))?;
        Ok(figures.split(' ').next().unwrap_or_default().parse::<f64>()?)
    };
    fs::read_dir(format!("/proc/{process}/task"))?.map(of_thread).sum()
}
