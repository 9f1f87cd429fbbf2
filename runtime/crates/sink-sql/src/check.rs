//! Reports, for all tables at once, what the sink would refuse and could not fix. It changes nothing.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use cdc_core::findings::Findings;
use cdc_sink_kit::SinkStartState;
use cdc_sink_kit::ownership::TargetWriter;
use plugin_sdk::Shape;

use crate::catalog::{self, TargetName, locate};
use crate::dialect::{Dialect, MissingPrivilege};
use crate::error::is_transient;
use crate::mapping::{TableMapping, check_key};
use crate::prepare::check_not_dropped;
use crate::registry::WriterRegistry;
use crate::settings::SinkSettings;
use crate::staging::KeyChange;

pub async fn privileges(
    connection: &mut impl Dialect,
    tables: impl Iterator<Item = TargetName>,
    findings: &mut Findings,
) -> Result<()> {
    let mut problems = BTreeSet::new();
    for wanted in tables {
        let (name, exists) = locate(connection, &wanted).await?;
        problems.extend(connection.missing_privileges(&name, exists).await?);
    }
    problems
        .into_iter()
        .for_each(|MissingPrivilege { cause, grant }| findings.fault(cause, &grant));
    Ok(())
}

pub async fn targets<D: Dialect>(
    connection: &mut D,
    settings: &SinkSettings,
    start_state: Option<&SinkStartState>,
    shapes: &[Shape],
) -> Result<()> {
    let (registry, mut problems) = (WriterRegistry::read(connection).await?, Vec::new());
    for shape in shapes {
        let wanted = settings.target_name(&shape.name);
        let (name, exists) = locate(connection, &wanted).await?;
        let check = async {
            if !exists {
                return start_state
                    .map_or(Ok(()), |state| check_not_dropped(state, &wanted, shape, false));
            }
            let schema = connection.read_schema(&name).await?;
            if !settings.allow_triggers {
                catalog::check_no_triggers(connection, &name).await?;
            }
            let Some(start_state) = start_state else { return Ok(()) };
            let writer = TargetWriter::new(&start_state.pipeline, &settings.options.policy);
            let others = registry.other_writers(&name, start_state);
            writer.check_no_overlap(&others, &name.to_string())?;
            // A table that has had rows may be about to follow some DDL.
            if let Some(previous) = start_state.journal.shape(&shape.name)? {
                if others.is_empty() && start_state.is_unrepaired(&shape.name) {
                    let (target, previous) = (&schema, Some(&previous));
                    KeyChange { settings, start_state, target, shape, previous }
                        .check(connection)
                        .await?;
                }
                return Ok(());
            }
            if !others.is_empty() {
                check_key(&schema, shape, &settings.options.policy, true)?;
            }
            let table = TableMapping::new(connection, shape, &schema, settings)?;
            let types = table.columns.iter().try_for_each(|column| D::check_type(&column.codec));
            types.map_err(|error| error.context(name.to_string()))
        };
        match check.await {
            Err(error) if is_transient::<D>(&error) => return Err(error),
            result => problems.extend(result.err().map(|error| format!("{error:#}"))),
        }
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}
