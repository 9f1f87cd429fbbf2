//! Compares peak memory with that for a tenth of the rows.

pub mod join;
pub mod resync;
pub mod transaction;

use anyhow::Result;

pub fn compare_with_a_tenth(
    name: &str,
    rows: u64,
    peak: impl Fn(u64) -> Result<f64>,
) -> Result<()> {
    // Leaves the compiled plugins in the cache.
    peak(rows / 100)?;
    let (small, large) = (peak(rows / 10)?, peak(rows)?);
    let ratio = large / small;
    println!(
        "{name}: {large:.0} MB for {rows} rows, {ratio:.2} times the {small:.0} MB for a tenth"
    );
    Ok(())
}
