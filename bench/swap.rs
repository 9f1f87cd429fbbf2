//! Measures how long a swap delays rows. Rows come at a steady rate, and each is timed from input
//! to output, in a run with swaps and in one without.

use std::io::{BufRead, BufReader, Write};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use crate::capture::{REPLAYED_SOURCE, row, table};
use crate::process::command;

const ROWS_PER_TICK: u64 = 10;
const TICK: Duration = Duration::from_millis(2);
const TICKS_PER_SWAP: u64 = 200;

fn pipeline(version: u64) -> String {
    format!(
        "backfill = false\n{REPLAYED_SOURCE}[[transform]]\nplugin = 'enrich'\n\
         config = {{ table = 'orders', with = 'products', on = {{ PRODUCT_ID = 'ID' }}, columns = {{ P = 'NAME' }} }}\n\
         [[transform]]\nplugin = 'compute'\nconfig.columns.V = '{version}'\n\
         [[sink]]\ntype = 'print'\nformat = 'table'\n"
    )
}

pub fn run(swaps: u64) -> Result<()> {
    let ((baseline, _), (swapping, log)) = (delays(swaps, false)?, delays(swaps, true)?);
    let figures = |before: &str| -> Vec<f64> {
        let lines = log.lines().filter_map(|line| line.split_once("swapped the transforms,"));
        lines
            .filter_map(|(_, rest)| rest.split_once(before)?.1.split(' ').next()?.parse().ok())
            .collect()
    };
    ensure!(figures(" in ").len() as u64 == swaps, "not every swap took place:\n{log}");
    let ratio = median_and_max(swapping.clone()).1 / median_and_max(baseline.clone()).1;
    for (name, times) in [
        ("A swap's pause beyond draining", figures(" in ")),
        ("Its draining", figures(" after ")),
        ("A row's delay with swaps", swapping),
        ("A row's delay with none", baseline),
    ] {
        let (median, longest) = median_and_max(times);
        println!("{name}: median {median:.1} ms, longest {longest:.1} ms");
    }
    println!("The longest delay with {swaps} swaps is {ratio:.2} times that with none");
    Ok(())
}

/// The median and the greatest.
fn median_and_max(mut times: Vec<f64>) -> (f64, f64) {
    times.sort_by(f64::total_cmp);
    (times[times.len() / 2], times[times.len() - 1])
}

/// Each row's delay in milliseconds, and the log.
fn delays(rounds: u64, swaps: bool) -> Result<(Vec<f64>, String)> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let (file, log) = (folder.path().join("job.toml"), folder.path().join("log"));
    fs::write(&file, pipeline(0))?;
    let mut command = command(folder.path(), &["--replay", "/dev/stdin"]);
    let mut child =
        command.stdout(std::process::Stdio::piped()).stderr(fs::File::create(&log)?).spawn()?;
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipe")?;
    let mut output = BufReader::new(output).lines();
    let tables = [table("ORDERS", &["ID", "PRODUCT_ID"]), table("PRODUCTS", &["ID", "NAME"])];
    writeln!(
        input,
        "{}\n{}",
        tables.join("\n"),
        row("PRODUCTS", format_args!(r#""ID":1,"NAME":"pot""#))
    )?;
    output.next().context("it did not start")??;

    let ((sender, sent), ticks) = (mpsc::channel(), (rounds + 1) * TICKS_PER_SWAP);
    let feeder = thread::spawn(move || -> Result<()> {
        let began = Instant::now();
        for tick in 0..ticks {
            thread::sleep((TICK * u32::try_from(tick)?).saturating_sub(began.elapsed()));
            if swaps && tick % TICKS_PER_SWAP == 0 && tick / TICKS_PER_SWAP < rounds {
                fs::write(&file, pipeline(tick + 1))?;
            }
            for id in tick * ROWS_PER_TICK..(tick + 1) * ROWS_PER_TICK {
                sender.send((id, Instant::now()))?;
                let line = row("ORDERS", format_args!(r#""ID":{id},"PRODUCT_ID":1"#)) + "\n";
                input.write_all(line.as_bytes())?;
            }
        }
        Ok(())
    });
    let mut delays = Vec::new();
    for (line, (id, at)) in output.zip(sent) {
        delays.push(at.elapsed().as_secs_f64() * 1e3);
        let line = line?;
        ensure!(
            line.starts_with(&format!("+I ORDERS  ID={id}  PRODUCT_ID=1  P=\"pot\"")),
            "wrong: {line}"
        );
    }
    feeder.join().ok().context("the feeder crashed")??;
    let is_whole = child.wait()?.success() && delays.len() as u64 == ticks * ROWS_PER_TICK;
    let log = fs::read_to_string(log)?;
    ensure!(is_whole, "not all rows were delivered:\n{log}");
    Ok((delays, log))
}
