//! Connects, checks, and finds the tables and the place to start from.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow};
use cdc_core::findings::Findings;
use cdc_mysql_client as mysql_client;
use cdc_source_kit::{BadInput, SourceContext};
use plugin_sdk::TableName;
use tracing::{info, warn};

use crate::Mysql;
use crate::events::EventWriter;
use crate::link::Link;
use crate::note::{Note, TableStates, as_shadow};
use crate::server::catalog::Description;
use crate::server::{Session, catalog, checks, resume};
use crate::settings::Settings;
use crate::shadow::Shadow;

const LOCK_WAIT_TIMEOUT: u16 = 1205;

impl Mysql {
    pub(super) fn open(
        settings: Settings,
        writer: EventWriter,
        memory: SourceContext,
        findings: &mut Findings,
    ) -> Result<Self> {
        let unchecked =
            || BadInput::wrap(anyhow!("the rest cannot be checked until that is mended"));
        let mut link =
            Link::open(settings, memory.folder, memory.run.shutdown).map_err(BadInput::wrap)?;
        if !link.check(findings).map_err(BadInput::wrap)? {
            return Err(unchecked());
        }
        let Link { settings, server, session, .. } = &mut link;
        checks::advise(server, session, findings).map_err(BadInput::wrap)?;
        // Before the catalog is read, so that all later DDL is in the stream.
        let place =
            resume::first_place(&settings.start, server, session).map_err(BadInput::wrap)?;
        let listing = catalog::list(server, session).map_err(BadInput::wrap)?;

        let mut ledger = TableStates::load(&memory.notes).map_err(BadInput::wrap)?;
        let known = listing.iter().chain(ledger.captured().keys()).chain(ledger.removed());
        settings.tables.bind(&Vec::from_iter(BTreeSet::from_iter(known)), true).map_err(
            |error| {
                anyhow!("{error:#} (the user sees only the tables that it has the grant SELECT on)")
            },
        )?;
        ledger.retain(&settings.tables);
        let taken = listing.iter().filter(|name| settings.tables.has(name));
        let (plain, odd): (Vec<_>, Vec<_>) = taken.partition(|name| Shadow::of(name).is_none());
        for name in plain.into_iter().chain(odd) {
            if let Some(shadow) = as_shadow(&ledger, name).filter(|_| !settings.tables.names(name))
            {
                info!(
                    "{name} is left out, as a tool's copy of {}, unless `tables` names it",
                    shadow.base
                );
            } else if !ledger.contains(name) {
                ledger.add(name, Note::new());
            }
        }

        let present = describe(&mut link, &ledger, findings).map_err(BadInput::wrap)?;
        let opened_at = link.end_of_log().map_err(BadInput::wrap)?;
        Ok(Self { link, writer, ledger, present, opened_at, place, is_first_run: true })
    }
}

fn look_up_patiently(session: &mut Session, name: &TableName) -> Result<Option<Description>> {
    loop {
        match catalog::look_up(session, name) {
            Err(error) if mysql_client::code(&error) == Some(LOCK_WAIT_TIMEOUT) => {
                warn!("{name} is locked in the source; waiting for it");
            }
            outcome => return outcome,
        }
    }
}

fn describe(
    Link { settings, server, session, .. }: &mut Link,
    ledger: &TableStates,
    findings: &mut Findings,
) -> Result<BTreeMap<TableName, Option<Description>>> {
    let (mut present, faults) = (BTreeMap::new(), findings.faults().count());
    for name in ledger.captured().keys() {
        let description = match look_up_patiently(session, name) {
            Err(error) if checks::is_denied(&error) => {
                checks::deny_table(name, session, findings).map(|()| None)?
            }
            outcome => {
                findings.note(outcome.with_context(|| format!("cannot read {name}"))).flatten()
            }
        };
        if let Some(description) = &description {
            checks::check_table((name, description), (server, settings), findings);
        }
        present.insert(name.clone(), description);
    }
    match present.len() {
        _ if findings.faults().count() > faults => {}
        1 => findings.passed("its table can be read"),
        count => findings.passed(format!("{count} tables can be read")),
    }
    Ok(present)
}
