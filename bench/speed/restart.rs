//! Measures a restart with many tables and nothing to deliver, beside one with a tenth of them.

use anyhow::Result;

use crate::mysql::Mysql;
use crate::orders::{COLUMNS, RENAME};
use crate::process::{command, folder, fresh_command, measure, median_of};

pub fn run(tables: u64, repeats: usize) -> Result<()> {
    let server = Mysql::start()?;
    let seconds = |count: u64| {
        let (folder, url) = (folder()?, server.url());
        let create = |index| format!("CREATE TABLE shop_{count}.orders_{index} {COLUMNS};\n");
        let script = format!(
            "CREATE DATABASE shop_{count};\n{}",
            (0..count).map(create).collect::<String>()
        );
        server.run(&[script], folder.path())?;
        let pipeline = format!(
            "[source]\ntype = 'mysql'\nurl = '{url}?require_ssl=false'\ntables = ['shop_{count}.*']\n{RENAME}\
             [[sink]]\ntype = 'mysql'\nurl = '{url}/copy_{count}?require_ssl=false'\n"
        );
        measure(&mut fresh_command(folder.path(), &pipeline)?)?;
        anyhow::Ok(
            median_of(repeats, || measure(&mut command(folder.path(), &["--once"])))?.seconds,
        )
    };
    let (few, many) = (seconds(tables / 10)?, seconds(tables)?);
    println!(
        "A restart with {tables} tables: {many:.2} s, {:.1} times that with a tenth",
        many / few
    );
    Ok(())
}
