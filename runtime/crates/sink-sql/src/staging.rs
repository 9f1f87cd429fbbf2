//! Gives a target another key without emptying it: a backfill fills a staging table, which then
//! takes the target's name.

use anyhow::{Result, ensure};
use plugin_sdk::Shape;
use plugin_sdk::names::same_but_for_case;
use tracing::info;
use xxhash_rust::xxh3::xxh3_64;

use crate::catalog::{TargetName, TargetSchema, count_rows, locate, run_ddl};
use crate::dialect::Scalar::Text;
use crate::dialect::{Dialect, Sql};
use crate::prepare::TablePreparer;

/// Its name is short whatever the target's is.
fn helper_table(target: &TargetName, purpose: &str) -> TargetName {
    let table = format!("_cdc_run_{purpose}_{:016x}", xxh3_64(target.table.as_bytes()));
    TargetName { schema: target.schema.clone(), table }
}

/// The target's staging table, if it has one and cannot take the shape's rows itself.
pub async fn find(
    connection: &mut impl Dialect,
    target: &TargetSchema,
    shape: &Shape,
) -> Result<Option<TargetName>> {
    if has_key_of(target, shape) {
        return Ok(None);
    }
    let (staging, exists) = locate(connection, &helper_table(&target.name, "new")).await?;
    Ok(exists.then_some(staging))
}

/// Puts the staging table in the target's place, at one stroke.
pub async fn swap_in<D: Dialect>(connection: &mut D, target: &TargetName) -> Result<()> {
    let (staging, retired) = (&helper_table(target, "new"), &helper_table(target, "old"));
    run_ddl(connection, &D::sql(Sql::ReplaceTable { target, staging, retired })).await?;
    info!("{target} has its new key");
    drop_if_present(connection, retired).await
}

impl TablePreparer<'_> {
    /// Returns the table to write to in place of a target that has the `previous` shape's key.
    /// `wanted` is the target's name from the settings.
    pub async fn stage<D: Dialect>(
        &self,
        connection: &mut D,
        (wanted, target): (&TargetName, &TargetSchema),
        shape: &Shape,
        previous: Option<&Shape>,
    ) -> Result<Option<TargetName>> {
        let staging = helper_table(&target.name, "new");
        drop_if_present(connection, &helper_table(&target.name, "old")).await?;
        if has_key_of(target, shape) {
            return drop_if_present(connection, &staging).await.map(|()| None);
        }
        let has_new_key = previous.is_some_and(|previous| !has_same_key(previous, shape));
        let (table, quoted) = (&target.name.quoted::<D>(), &staging.quoted::<D>());
        match (find(connection, target, shape).await?, has_new_key) {
            (None, false) => return Ok(None),
            (None, true) => {
                self.check_can_replace(connection, (wanted, &target.name), shape).await?;
                run_ddl(connection, &D::sql(Sql::CreateTableLike { table: quoted, like: table }))
                    .await?;
                info!("{} keeps its old key and rows until {staging} is filled", target.name);
            }
            // The key has changed again, and only an empty table can take another.
            (Some(_), true) => run_ddl(connection, &format!("TRUNCATE TABLE {quoted}")).await?,
            (Some(_), false) => {}
        }
        Ok(Some(staging))
    }

    /// Refuses a target that has anything which its replacement would lack.
    async fn check_can_replace<D: Dialect>(
        &self,
        connection: &mut D,
        (wanted, name): (&TargetName, &TargetName),
        shape: &Shape,
    ) -> Result<()> {
        let (policy, key) = (&self.settings.options.policy, shape.key.join(", "));
        let change = format!("{name} would be replaced with a table that has the key ({key})");
        policy.check_schema_change(&format!("give {name} the key ({key})"))?;
        ensure!(
            !policy.keeps_deleted_rows(),
            "{change}, which would lose the rows that `on_delete` or `on_truncate` keeps. Go back to \
             the old key, or give the sink another `table`"
        );
        let names = [Text(&name.schema), Text(&name.table)];
        let foreign_keys =
            connection.query(&D::sql(Sql::ListForeignKeys), &[names, names].concat()).await?;
        ensure!(
            foreign_keys.rows.is_empty() && connection.triggers(name).await?.is_empty(),
            "{change}, which would lose its foreign keys and triggers. Drop those, or give the sink \
             another `table`"
        );
        if policy.owned_scope.is_some() || self.start_state.take_over.is_some() {
            return Ok(());
        }
        // A keyless table's rows are counted in the registry, and only there.
        let written = match self.delivery.ownership().count_written(&wanted.to_string())? {
            0 => self.registry.of(name).map(|registration| registration.row_count).sum(),
            keys => keys,
        };
        let unknown =
            count_rows(connection, name, "TRUE", Vec::new()).await?.saturating_sub(written);
        ensure!(
            unknown == 0,
            "{change}, and this pipeline has no record of writing {unknown} of its rows. If they may \
             go, run `cdc-run resync --take-over` on the pipeline file. Otherwise go back to the old \
             key, or give the sink another `table`"
        );
        Ok(())
    }
}

fn has_key_of(target: &TargetSchema, shape: &Shape) -> bool {
    match shape.key.is_empty() {
        true => target.primary_key.is_none(),
        false => target.index_on(&shape.key).is_some(),
    }
}

/// A renamed column is the same one.
fn has_same_key(previous: &Shape, shape: &Shape) -> bool {
    let was_key = |name: &String| {
        let name =
            shape.exact(name).and_then(|column| column.renamed_from.as_ref()).unwrap_or(name);
        previous.key.iter().any(|old| same_but_for_case(old, name))
    };
    previous.key.len() == shape.key.len() && shape.key.iter().all(was_key)
}

/// It looks first, as the user may lack the privilege to drop.
async fn drop_if_present<D: Dialect>(connection: &mut D, name: &TargetName) -> Result<()> {
    match locate(connection, name).await? {
        (name, true) => run_ddl(connection, &format!("DROP TABLE {}", name.quoted::<D>())).await,
        _ => Ok(()),
    }
}
