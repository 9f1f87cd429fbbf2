//! What the connectors' options have in common.

use crate::draft::{Draft, Keys, setting};
use crate::options::{Given, Options};
use crate::{Outcome, Remarks, refuse};

/// Those of MySQL's JDBC driver that change no row.
const NEEDLESS_PROPERTIES: [&str; 22] = [
    "allowmultiqueries",
    "allowpublickeyretrieval",
    "autoreconnect",
    "cacheprepstmts",
    "characterencoding",
    "charactersetresults",
    "connectiontimezone",
    "connecttimeout",
    "createdatabaseifnotexist",
    "failoverreadonly",
    "maxreconnects",
    "nullcatalogmeanscurrent",
    "rewritebatchedstatements",
    "servertimezone",
    "sockettimeout",
    "tinyint1isbit",
    "usejdbccomplianttimezoneshift",
    "uselegacydatetimecode",
    "useserverprepstmts",
    "usetimezone",
    "useunicode",
    "zerodatetimebehavior",
];

#[derive(Clone, Default, PartialEq)]
pub struct Login {
    pub user: Option<String>,
    pub password: Option<String>,
}

impl Login {
    pub fn take(options: &mut Options) -> Self {
        Self {
            user: options.value("username"),
            password: options.take("password").map(|own| own.value),
        }
    }

    /// Takes what stands before an `@` out of a URL that has lost its scheme.
    pub fn strip<'u>(&mut self, address: &'u str, line: u64) -> Outcome<&'u str> {
        let (login, rest) = address.rsplit_once('@').unwrap_or(("", address));
        if rest.contains(['(', ';', '=', ',']) {
            return refuse(line, "a URL can only be carried over with one host, a port and a path");
        }
        if login.is_empty() {
            return Ok(rest);
        }
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let decoded = |own| percent_encoding::percent_decode_str(own).decode_utf8_lossy().into();
        self.user.get_or_insert_with(|| decoded(user));
        self.password.get_or_insert_with(|| decoded(password));
        Ok(rest)
    }

    pub fn write(&self, variable: &str, keys: &mut Keys, draft: &mut Draft) {
        if let Some(user) = &self.user {
            keys.set("user", setting(user));
        }
        if let Some(password) = self.password.as_ref().filter(|own| !own.is_empty()) {
            keys.set("password", draft.password(variable, password));
        }
    }
}

/// The end of a MySQL URL, for these properties of the JDBC driver.
pub fn mysql_parameters(properties: &[Given], remarks: &mut Remarks) -> Outcome<&'static str> {
    let (mut mode, mut uses, mut requires, mut verifies) = (None, true, false, false);
    for Given { name, value, line } in properties {
        let value = value.trim().to_lowercase();
        let is_on = !["false", "no"].contains(&&*value);
        match (&*name.to_lowercase(), &*value) {
            ("usessl", _) => uses = is_on,
            ("requiressl", _) => requires = is_on,
            ("verifyservercertificate", _) => verifies = is_on,
            ("sslmode", _) => mode = Some((value, *line)),
            (own, _) if NEEDLESS_PROPERTIES.contains(&own) => {
                remarks.note(*line, format!("the JDBC property {name} is needless here"))
            }
            // It may be the end of a password.
            (_, "") => {
                return refuse(
                    *line,
                    "a JDBC property has no value; in a URL, write an & that is meant as %26",
                );
            }
            _ => return refuse(*line, format!("the JDBC property {name} cannot be carried over")),
        }
    }
    // As in Connector/J, the older properties count only with no sslMode.
    let older = match (uses, verifies, requires) {
        (false, ..) => "disabled",
        (_, true, _) => "verify_ca",
        (_, _, true) => "required",
        _ => "preferred",
    };
    let line = properties.first().map_or(0, |property| property.line);
    let (mode, line) = mode.unwrap_or((older.into(), line));
    if mode.starts_with("verify") {
        remarks.note(line, "for a certificate from an authority of your own, add `ca_file`");
    }
    // The second spellings are MariaDB's.
    Ok(match &*mode {
        "disabled" | "disable" => "?require_ssl=false",
        "preferred" => "",
        "required" | "trust" => "?require_ssl=true&verify_ca=false&verify_identity=false",
        "verify_ca" | "verify-ca" => "?require_ssl=true&verify_identity=false",
        "verify_identity" | "verify-full" => "?require_ssl=true",
        _ => {
            let known = "DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY";
            return refuse(line, format!("the JDBC property sslMode must be {known}"));
        }
    })
}

/// Java also writes an offset as `GMT+8` or `UTC+08:00`.
pub fn zone_setting(zone: &str) -> String {
    let offset = zone.strip_prefix("GMT").or_else(|| zone.strip_prefix("UTC")).unwrap_or(zone);
    // A + that was not escaped in a URL has become a blank.
    match offset.replace(' ', "+").split_at_checked(1) {
        Some((sign @ ("+" | "-"), rest)) => {
            let (hours, minutes) = rest.split_once(':').unwrap_or((rest, ""));
            setting(&format!("{sign}{hours:0>2}{minutes}"))
        }
        _ => setting(zone),
    }
}

/// A part of a table pattern that takes just this name.
pub fn pattern_part(name: &str) -> String {
    let is_special = name.contains(['.', '*', '!']) || name.trim() != name;
    if is_special { format!("\"{name}\"") } else { name.into() }
}

/// Refuses a name that would be taken for a template.
pub fn plain_name(Given { name, value, line }: Given) -> Outcome<String> {
    if value.replace("${", "").contains('{') {
        return refuse(
            line,
            format!(
                "a '{name}' that depends on the row cannot be carried over; the route plugin does that"
            ),
        );
    }
    Ok(value)
}
