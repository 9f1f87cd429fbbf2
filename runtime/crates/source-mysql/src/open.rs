//! Opens the source: connects, runs the checks, and finds the tables and the start position.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow};
use cdc_core::findings::Findings;
use cdc_mysql_client as mysql_client;
use cdc_source_kit::{BadInput, SourceContext};
use plugin_sdk::TableName;
use tracing::{info, warn};

use crate::MysqlSource;
use crate::client::SourceClient;
use crate::events::EventWriter;
use crate::server::catalog::CatalogTable;
use crate::server::{Session, catalog, checks, resume};
use crate::settings::MysqlSettings;
use crate::shadow::ShadowTable;
use crate::table_state::{MysqlTableState, TableStates, as_shadow};

const LOCK_WAIT_TIMEOUT: u16 = 1205;

impl MysqlSource {
    pub(super) fn open(
        settings: MysqlSettings,
        writer: EventWriter,
        context: SourceContext,
        findings: &mut Findings,
    ) -> Result<Self> {
        let unchecked =
            || BadInput::wrap(anyhow!("the rest cannot be checked until that is fixed"));
        let mut client = SourceClient::open(settings, context.folder, context.run.shutdown)
            .map_err(BadInput::wrap)?;
        if !client.check(findings).map_err(BadInput::wrap)? {
            return Err(unchecked());
        }
        let SourceClient { settings, server, session, .. } = &mut client;
        checks::warn_of_risks(server, session, findings).map_err(BadInput::wrap)?;
        // This comes before the catalog is read, so that all later DDL is in the stream.
        let position =
            resume::initial_position(&settings.start, server, session).map_err(BadInput::wrap)?;
        let listing = catalog::list(server, session).map_err(BadInput::wrap)?;

        let mut table_states = TableStates::load(&context.notes).map_err(BadInput::wrap)?;
        let known =
            listing.iter().chain(table_states.captured().keys()).chain(table_states.removed());
        settings.tables.bind(&Vec::from_iter(BTreeSet::from_iter(known)), true).map_err(
            |error| {
                anyhow!("{error:#} (the user sees only the tables that it has the grant SELECT on)")
            },
        )?;
        table_states.retain(&settings.tables);
        let selected = listing.iter().filter(|name| settings.tables.has(name));
        let (ordinary, shadow_like): (Vec<_>, Vec<_>) =
            selected.partition(|name| ShadowTable::of(name).is_none());
        for name in ordinary.into_iter().chain(shadow_like) {
            if let Some(shadow) =
                as_shadow(&table_states, name).filter(|_| !settings.tables.names(name))
            {
                info!(
                    "{name} is left out, as a tool's copy of {}, unless `tables` names it",
                    shadow.base
                );
            } else if !table_states.contains(name) {
                table_states.add(name, MysqlTableState::new());
            }
        }

        let catalog_tables =
            describe(&mut client, &table_states, findings).map_err(BadInput::wrap)?;
        let opened_at = client.end_of_log().map_err(BadInput::wrap)?;
        Ok(Self {
            client,
            writer,
            table_states,
            catalog_tables,
            opened_at,
            position,
            is_first_run: true,
        })
    }
}

fn look_up_when_unlocked(session: &mut Session, name: &TableName) -> Result<Option<CatalogTable>> {
    loop {
        match catalog::look_up(session, name) {
            Err(error) if mysql_client::error_code(&error) == Some(LOCK_WAIT_TIMEOUT) => {
                warn!("{name} is locked in the source; waiting for it");
            }
            outcome => return outcome,
        }
    }
}

fn describe(
    SourceClient { settings, server, session, .. }: &mut SourceClient,
    table_states: &TableStates,
    findings: &mut Findings,
) -> Result<BTreeMap<TableName, Option<CatalogTable>>> {
    let (mut catalog_tables, faults) = (BTreeMap::new(), findings.faults().count());
    for name in table_states.captured().keys() {
        let description = match look_up_when_unlocked(session, name) {
            Err(error) if checks::is_denied(&error) => {
                checks::report_table_denied(name, session, findings).map(|()| None)?
            }
            outcome => findings
                .fault_if_error(outcome.with_context(|| format!("cannot read {name}")))
                .flatten(),
        };
        if let Some(description) = &description {
            checks::check_table((name, description), (server, settings), findings);
        }
        catalog_tables.insert(name.clone(), description);
    }
    match catalog_tables.len() {
        _ if findings.faults().count() > faults => {}
        1 => findings.passed("its table can be read"),
        count => findings.passed(format!("{count} tables can be read")),
    }
    Ok(catalog_tables)
}
