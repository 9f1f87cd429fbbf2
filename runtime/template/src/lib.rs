use plugin_sdk::{NoConfig, Result, Row, RowContext, RowTransform, Setup};

struct Plugin;

impl RowTransform for Plugin {
    type Config = NoConfig;

    fn new(_: NoConfig, _: &Setup) -> Result<Self> {
        Ok(Plugin)
    }

    fn row<'a>(&mut self, mut row: Row<'a>, _: &RowContext) -> Result<Option<Row<'a>>> {
        let Some(email) = row.get::<Option<String>>("EMAIL")? else { return Ok(Some(row)) };
        let domain = email.rsplit_once('@').map_or("", |(_, domain)| domain);
        row.set("EMAIL", format!("***@{domain}"));
        Ok((!domain.ends_with(".test")).then_some(row))
    }
}

plugin_sdk::export_rows!(Plugin);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
