//! The connectors `jdbc`, `elasticsearch-7`, `print` and `blackhole`.

use cdc_core::config::check_cleartext_password;
use url::Url;

use crate::connector::{Login, mysql_parameters, plain_name, zone_setting};
use crate::draft::{Draft, Keys, list, setting};
use crate::options::{Given, Options};
use crate::table::Table;
use crate::{Outcome, Remarks, refuse};

const ALLOW_CLEARTEXT: &str = "allow_cleartext_password";
const NEEDLESS: [&str; 19] = [
    "connection.max-retry-timeout",
    "connection.request-timeout",
    "connection.timeout",
    "document-id.key-delimiter=_",
    "driver",
    "failure-handler=fail",
    "failure-handler=retry-rejected",
    "format=json",
    "json.timestamp-format.standard",
    "lookup.*",
    "print-identifier",
    "sink.buffer-flush.*",
    "sink.bulk-flush.*",
    "sink.delivery-guarantee",
    "sink.flush-on-checkpoint",
    "sink.max-retries",
    "sink.parallelism",
    "socket.timeout",
    "standard-error",
];

pub struct Sink {
    pub keys: Keys,
    /// Whether it stores rows, and so needs their key.
    pub keeps_rows: bool,
}

impl Sink {
    pub fn printing() -> Self {
        let mut keys = Keys::default();
        keys.set("type", "\"print\"").set("format", "\"table\"");
        Self { keys, keeps_rows: false }
    }

    /// `zone` is that of the query's zoneless times.
    pub fn of(
        table: &Table,
        zone: Option<&String>,
        draft: &mut Draft,
        remarks: &mut Remarks,
    ) -> Outcome<Self> {
        let (mut options, mut keys) = (table.options.clone(), Keys::default());
        let connector = options.require("connector")?;
        let sink = match &*connector.value.to_lowercase() {
            "print" => Self::printing(),
            "blackhole" => {
                Self { keys: keys.set("type", "\"discard\"").clone(), keeps_rows: false }
            }
            "jdbc" => Self { keys: jdbc(&mut options, zone, draft, remarks)?, keeps_rows: true },
            "elasticsearch-7" | "elasticsearch-8" | "opensearch" | "opensearch-2" => {
                Self { keys: elasticsearch(&mut options, draft)?, keeps_rows: true }
            }
            other => {
                let known = "'jdbc' for MySQL, 'elasticsearch-7', 'print' and 'blackhole'";
                return refuse(
                    connector.line,
                    format!("the connector '{other}' cannot be written here, only {known}"),
                );
            }
        };
        options.finish(&NEEDLESS, remarks).map(|()| sink)
    }
}

fn jdbc(
    options: &mut Options,
    zone: Option<&String>,
    draft: &mut Draft,
    remarks: &mut Remarks,
) -> Outcome<Keys> {
    let (Given { value, line, .. }, mut login) = (options.require("url")?, Login::take(options));
    let rest = ["jdbc:mysql://", "jdbc:mariadb://"].iter().find_map(|own| value.strip_prefix(own));
    let Some(rest) = rest else { return refuse(line, "'url' must begin with jdbc:mysql://") };
    let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (mut properties, mut zone) = (Vec::new(), zone.cloned());
    for (name, value) in url::form_urlencoded::parse(query.as_bytes()).into_owned() {
        match &*name {
            "user" => _ = login.user.get_or_insert(value),
            "password" => _ = login.password.get_or_insert(value),
            "serverTimezone" | "connectionTimeZone" if !["LOCAL", "SERVER"].contains(&&*value) => {
                zone = Some(value)
            }
            _ => properties.push(Given { name, value, line }),
        }
    }
    // MariaDB's driver takes this for the strictest mode, where MySQL's only prefers TLS.
    let is_on = |property: &Given| {
        property.name.eq_ignore_ascii_case("useSsl") && property.value.eq_ignore_ascii_case("true")
    };
    if value.starts_with("jdbc:mariadb:") && properties.iter().any(is_on) {
        properties.insert(0, Given { name: "sslMode".into(), value: "verify-full".into(), line });
    }
    let url = format!(
        "mysql://{}{}",
        login.strip(address, line)?,
        mysql_parameters(&properties, remarks)?
    );
    let mut keys = Keys::default();
    keys.set("type", "\"mysql\"").set("url", setting(&url));
    login.write("MYSQL_PASSWORD", &mut keys, draft);
    let name = plain_name(options.require("table-name")?)?.replace('`', "");
    let (database, table) =
        name.split_once('.').map_or((None, &*name), |(one, other)| (Some(one), other));
    database.iter().for_each(|own| _ = keys.set("database", setting(own)));
    keys.set("table", setting(table));
    zone.iter().for_each(|zone| _ = keys.set("timezone", zone_setting(zone)));
    Ok(keys)
}

fn elasticsearch(options: &mut Options, draft: &mut Draft) -> Outcome<Keys> {
    let (Given { value: hosts, line, .. }, mut login) =
        (options.require("hosts")?, Login::take(options));
    let prefix =
        options.value("connection.path-prefix").map(|own| format!("/{}", own.trim_matches('/')));
    let mut unencrypted = Vec::new();
    let url = |host: &str| {
        let (scheme, rest) = match host.split_once("://") {
            Some((scheme, rest)) => (format!("{scheme}://"), rest),
            None if host.starts_with("${") => (String::new(), host),
            None => return refuse(line, "each of 'hosts' must begin with http:// or https://"),
        };
        let address = login.strip(rest, line)?.trim_end_matches('/');
        let parsed = Url::parse(&format!("{scheme}{address}")).ok();
        let parsed = parsed.filter(|url| url.scheme() == "http" && !address.contains("${"));
        unencrypted.extend(parsed.and_then(|url| url.host_str().map(String::from)));
        Ok(setting(&format!("{scheme}{address}{}", prefix.as_deref().unwrap_or_default())))
    };
    let urls = hosts.split(';').map(str::trim).filter(|own| !own.is_empty());
    let urls: Vec<String> = urls.map(url).collect::<Outcome<_>>()?;
    let mut keys = Keys::default();
    keys.set("type", "\"elasticsearch\"")
        .set("url", if let [only] = &urls[..] { only.clone() } else { list(urls) });
    login.write("ELASTICSEARCH_PASSWORD", &mut keys, draft);
    // It is spelt as the sink's key, which a refusal names where the host is a variable.
    let is_allowed =
        options.value(ALLOW_CLEARTEXT).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if is_allowed {
        keys.set(ALLOW_CLEARTEXT, true);
    }
    let has_password = login.password.is_some_and(|password| !password.is_empty());
    let is_exposed = |host: &&String| check_cleartext_password(host, is_allowed, "").is_err();
    if let Some(host) = unencrypted.iter().find(is_exposed).filter(|_| has_password) {
        return refuse(
            line,
            format!(
                "the password would go to {host} unencrypted. Begin 'hosts' with https://, or, if \
                 you trust that network, add the option '{ALLOW_CLEARTEXT}' = 'true'"
            ),
        );
    }
    keys.set("index", setting(&plain_name(options.require("index")?)?));
    Ok(keys)
}
