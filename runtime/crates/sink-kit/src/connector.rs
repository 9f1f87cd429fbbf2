//! Describes a type of sink to the program's registry, and builds sinks from `[[sink]]` sections.

use anyhow::{Result, ensure};
use cdc_core::RunContext;
use cdc_core::config::{ConfigLocation, Section, SectionSchema, TableSelector};

use crate::print::{Format, Print};
use crate::{Policy, Route, Sink, TargetOf};

/// One `type` of `[[sink]]`. Each sink's crate exports one, and the program's registry lists them.
pub struct SinkConnector {
    pub name: &'static str,
    /// Adds the section's settings, other than `type`, `name` and `tables`, to the JSON Schema.
    pub schema: fn(SectionSchema) -> SectionSchema,
    /// Reads those settings. It must not validate their values, because in a dry run the variables
    /// in them may be unset.
    pub configure: fn(Section) -> Result<SinkConfig>,
}

/// A sink and, if it stores rows, the function that names its targets.
pub type BuiltSink = (Box<dyn Sink>, Option<TargetOf>);

pub type RoutedSink = (Route, Box<dyn Sink>);

type BuildSink = Box<dyn FnOnce(&RunContext) -> Result<BuiltSink>>;

/// A parsed `[[sink]]` section. The public fields are copied to the sink's [`Route`].
pub struct SinkConfig {
    pub typed_columns: Vec<String>,
    pub policy: Policy,
    pub prints: bool,
    pub is_changelog: bool,
    build: BuildSink,
}

impl SinkConfig {
    /// `build` validates the settings' values and creates the sink. It must not connect to a
    /// server.
    pub fn new(build: impl FnOnce(&RunContext) -> Result<BuiltSink> + 'static) -> Self {
        let (typed_columns, policy, prints, is_changelog) = Default::default();
        Self { typed_columns, policy, prints, is_changelog, build: Box::new(build) }
    }
}

/// Builds the sinks of the `[[sink]]` sections. A `dry_run` only checks the sections' keys, and
/// returns one `print` sink instead.
pub fn build_sinks(
    sections: Vec<Section>,
    connectors: &[SinkConnector],
    dry_run: Option<Format>,
    file: &ConfigLocation,
    run: &RunContext,
) -> Result<Vec<RoutedSink>> {
    let (mut sinks, mut types) = (Vec::<RoutedSink>::new(), Vec::new());
    for mut section in sections {
        section.expand_variables(|_| dry_run.is_none())?;
        let location = section.location().clone();
        let connector = section.take_type(connectors, |connector| connector.name)?;
        types.push(connector.name);
        let name = section.take("name")?.unwrap_or_else(|| default_name(connector.name, &types));
        let tables = TableSelector::take_from(&mut section)?;
        let SinkConfig { typed_columns, policy, prints, is_changelog, build } =
            (connector.configure)(section)?;
        if dry_run.is_some() {
            continue;
        }
        let has_valid_length = (1..=200).contains(&name.len());
        ensure!(has_valid_length, "{}: `name` must have 1 to 200 bytes", location.of("name"));
        let is_unique = sinks.iter().all(|(other, _)| other.name != name);
        ensure!(is_unique, "{location}: two sinks are called {name}");
        let (sink, target_of) = build(run).map_err(|error| location.locate(error))?;
        let route = Route {
            name,
            location,
            tables,
            typed_columns,
            target_of,
            policy,
            prints,
            is_changelog,
        };
        sinks.push((route, sink));
    }
    if let Some(format) = dry_run {
        let route = Route { prints: true, ..Route::for_all_tables("print", file) };
        sinks.push((route, Box::new(Print { format })));
    }
    Ok(sinks)
}

/// The first sink of a type is called `mysql`, the second `mysql-2`, and so on.
fn default_name(sink_type: &str, types_so_far: &[&str]) -> String {
    match types_so_far.iter().filter(|other| **other == sink_type).count() {
        1 => sink_type.into(),
        ordinal => format!("{sink_type}-{ordinal}"),
    }
}
