//! The connectors `oracle-cdc` and `mysql-cdc`.

use crate::connector::{Login, mysql_parameters, pattern_part};
use crate::draft::{Keys, pairs, setting};
use crate::options::{Given, Options};
use crate::table::Table;
use crate::{Outcome, Remarks, refuse};

pub const SNAPSHOT: &str = "\"snapshot\"";
const NEEDLESS: [&str; 38] = [
    "chunk-key.*",
    "chunk-meta.*",
    "connect.*",
    "connection.pool.size",
    "debezium.bigint.unsigned.handling.mode",
    "debezium.connect.*",
    "debezium.database.connection.adapter=logminer",
    "debezium.database.history*",
    "debezium.database.oracle.version",
    "debezium.database.tablename.case.insensitive",
    "debezium.decimal.handling.mode",
    "debezium.event.deserialization.failure.handling.mode",
    "debezium.event.processing.failure.handling.mode",
    "debezium.heartbeat.*",
    "debezium.include.schema.changes",
    "debezium.inconsistent.schema.handling.mode",
    "debezium.internal.log.mining.*",
    "debezium.lob.enabled",
    "debezium.log.mining.*",
    "debezium.max.*",
    "debezium.min.row.count.to.stream.result",
    "debezium.poll.interval.ms",
    "debezium.rac.nodes",
    "debezium.schema.history.*",
    "debezium.snapshot.fetch.size",
    "debezium.snapshot.locking.mode",
    "debezium.snapshot.mode=initial",
    "heartbeat.interval",
    "records.per.second",
    "scan.incremental.*",
    "scan.newly-added-table.enabled",
    "scan.parse.online.schema.changes.enabled",
    "scan.snapshot.fetch.size",
    "scan.startup.specific-offset.skip-events=0",
    "scan.startup.specific-offset.skip-rows=0",
    "server-id",
    "split-key.*",
    "use.legacy.json.format=false",
];
/// Among those for mining, these leave changes out.
const MINING_FILTERS: [&str; 4] = [
    "username.exclude.list",
    "username.include.list",
    "clientid.exclude.list",
    "clientid.include.list",
];

pub struct Source {
    pub server: Server,
    /// Takes its table.
    pub pattern: String,
    /// As TOML.
    pub start: String,
    /// That of its instants' clock.
    pub zone: Option<String>,
}

#[derive(PartialEq)]
pub struct Server {
    pub keys: Keys,
    pub login: Login,
    /// For the password.
    pub variable: &'static str,
}

impl Source {
    pub fn of(table: &Table, remarks: &mut Remarks) -> Outcome<Self> {
        let (mut options, mut keys) = (table.options.clone(), Keys::default());
        let (connector, login) = (options.require("connector")?, Login::take(&mut options));
        let (variable, schema, zone) = match &*connector.value.to_lowercase() {
            "oracle-cdc" => {
                oracle(&mut options, &mut keys)?;
                ("ORACLE_PASSWORD", options.require("schema-name")?, None)
            }
            "mysql-cdc" => {
                let tls = mysql_parameters(&options.take_all("jdbc.properties."), remarks)?;
                let url = format!("mysql://{}{tls}", address(&mut options, "3306")?);
                keys.set("type", "\"mysql\"").set("url", setting(&url));
                (
                    "SOURCE_PASSWORD",
                    options.require("database-name")?,
                    options.value("server-time-zone"),
                )
            }
            other => {
                let cause = format!(
                    "the connector '{other}' cannot be read here, only 'oracle-cdc' and 'mysql-cdc'"
                );
                return refuse(connector.line, cause);
            }
        };
        let pattern =
            format!("{}.{}", one_name(&schema)?, one_name(&options.require("table-name")?)?);
        let start = start(&mut options, variable == "ORACLE_PASSWORD")?;
        let mut filters = MINING_FILTERS
            .iter()
            .filter_map(|own| options.take(&format!("debezium.log.mining.{own}")));
        if let Some(Given { name, line, .. }) = filters.next() {
            return refuse(line, format!("the option '{name}' cannot be carried over"));
        }
        options.finish(&NEEDLESS, remarks)?;
        Ok(Self { server: Server { keys, login, variable }, pattern, start, zone })
    }
}

fn address(options: &mut Options, default_port: &str) -> Outcome<String> {
    let (host, port) = (options.require("hostname")?.value, options.value("port"));
    let is_ipv6 = host.parse::<std::net::Ipv6Addr>().is_ok();
    let host = if is_ipv6 { format!("[{host}]") } else { host };
    Ok(format!("{host}:{}", port.as_deref().unwrap_or(default_port)))
}

fn oracle(options: &mut Options, keys: &mut Keys) -> Outcome<()> {
    let connect = match options.take("url").or_else(|| options.take("debezium.database.url")) {
        Some(Given { value, line, .. }) => {
            ["hostname", "port", "database-name"].iter().for_each(|own| drop(options.take(own)));
            let Some(address) = value.trim().strip_prefix("jdbc:oracle:thin:@") else {
                return refuse(line, "'url' must begin with jdbc:oracle:thin:@");
            };
            match address.trim_start_matches('/').split(':').collect::<Vec<_>>()[..] {
                [host, port, instance] if !address.contains(['(', '/']) => {
                    format!("{host}:{port}/{instance}")
                }
                _ => address.trim_start_matches('/').into(),
            }
        }
        None => {
            format!("{}/{}", address(options, "1521")?, options.require("database-name")?.value)
        }
    };
    keys.set("type", "\"oracle\"").set("connect", setting(&connect));
    options
        .value("debezium.database.pdb.name")
        .iter()
        .for_each(|own| _ = keys.set("pdb", setting(own)));
    Ok(())
}

fn one_name(Given { name, value, line }: &Given) -> Outcome<String> {
    let is_variable = value.starts_with("${") && value.ends_with('}');
    if !is_variable && value.contains(['.', '*', '+', '?', '|', '[', '(', '{', '^', '\\', ',', '"'])
    {
        let remedy = "import the job with one table's name, and then merge the others into it with the rename plugin";
        return refuse(
            *line,
            format!("a regular expression as '{name}' cannot be carried over; {remedy}"),
        );
    }
    Ok(pattern_part(value))
}

fn start(options: &mut Options, is_oracle: bool) -> Outcome<String> {
    let Some(Given { value, line, .. }) = options.take("scan.startup.mode") else {
        return Ok(SNAPSHOT.into());
    };
    let mut offset = |name: &str| options.value(&format!("scan.startup.specific-offset.{name}"));
    let number = |own: Option<String>| own?.parse::<i64>().ok();
    let start = match &*value.trim().to_lowercase() {
        "initial" => Some(SNAPSHOT.into()),
        "latest-offset" => Some("\"latest\"".into()),
        "specific-offset" if is_oracle => {
            number(offset("scn")).map(|scn| format!("{{ scn = {scn} }}"))
        }
        "specific-offset" => match (offset("gtid-set"), offset("file"), number(offset("pos"))) {
            (Some(set), ..) => Some(pairs([("gtid", &*set)])),
            (_, Some(file), Some(at)) => {
                Some(format!("{{ file = {}, position = {at} }}", setting(&file)))
            }
            _ => None,
        },
        other => {
            let known = "'initial', 'latest-offset' and 'specific-offset' can";
            return refuse(
                line,
                format!("the scan.startup.mode '{other}' cannot be carried over; {known}"),
            );
        }
    };
    start.map_or_else(
        || refuse(line, "'specific-offset' needs its scn, its gtid-set, or its file and pos"),
        Ok,
    )
}
