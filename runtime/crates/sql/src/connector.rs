//! Translates the options that several connectors share: credentials, JDBC properties, time zones
//! and names.

use crate::builder::{PipelineBuilder, TomlSection, toml_string};
use crate::options::{TableOption, TableOptions};
use crate::{Notes, SqlResult, fail_at};

/// The properties of MySQL's JDBC driver that do not affect any row.
const IGNORED_JDBC_PROPERTIES: [&str; 22] = [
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
pub struct Credentials {
    pub user: Option<String>,
    pub password: Option<String>,
}

impl Credentials {
    pub fn take(options: &mut TableOptions) -> Self {
        Self {
            user: options.value("username"),
            password: options.take("password").map(|option| option.value),
        }
    }

    /// Moves `user:password@` from a URL without its scheme into these credentials, and returns the
    /// rest. Credentials from options take precedence.
    pub fn take_from_address<'u>(&mut self, address: &'u str, line: u64) -> SqlResult<&'u str> {
        let (user_info, rest) = address.rsplit_once('@').unwrap_or(("", address));
        if rest.contains(['(', ';', '=', ',']) {
            return fail_at(
                line,
                "a URL can only be carried over with one host, a port and a path",
            );
        }
        if user_info.is_empty() {
            return Ok(rest);
        }
        let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
        let decode =
            |encoded| percent_encoding::percent_decode_str(encoded).decode_utf8_lossy().into();
        self.user.get_or_insert_with(|| decode(user));
        self.password.get_or_insert_with(|| decode(password));
        Ok(rest)
    }

    pub fn write(&self, variable: &str, section: &mut TomlSection, builder: &mut PipelineBuilder) {
        section.set_if_some("user", self.user.as_deref().map(toml_string));
        if let Some(password) = self.password.as_ref().filter(|password| !password.is_empty()) {
            section.set("password", builder.password(variable, password));
        }
    }
}

/// Translates JDBC properties to the query string of a MySQL URL.
pub fn mysql_parameters(properties: &[TableOption], notes: &mut Notes) -> SqlResult<&'static str> {
    let (mut mode, mut uses_ssl, mut requires_ssl, mut verifies_certificate) =
        (None, true, false, false);
    for TableOption { name, value, line } in properties {
        let value = value.trim().to_lowercase();
        let is_on = !["false", "no"].contains(&&*value);
        match (&*name.to_lowercase(), &*value) {
            ("usessl", _) => uses_ssl = is_on,
            ("requiressl", _) => requires_ssl = is_on,
            ("verifyservercertificate", _) => verifies_certificate = is_on,
            ("sslmode", _) => mode = Some((value, *line)),
            (property, _) if IGNORED_JDBC_PROPERTIES.contains(&property) => {
                notes.add(*line, format!("the JDBC property {name} is needless here"))
            }
            // The name is not shown, because it may be the end of a password.
            (_, "") => {
                return fail_at(
                    *line,
                    "a JDBC property has no value; in a URL, write an & that is meant as %26",
                );
            }
            _ => return fail_at(*line, format!("the JDBC property {name} cannot be carried over")),
        }
    }
    // As in Connector/J, the legacy properties apply only if there is no sslMode.
    let legacy_mode = match (uses_ssl, verifies_certificate, requires_ssl) {
        (false, ..) => "disabled",
        (_, true, _) => "verify_ca",
        (_, _, true) => "required",
        _ => "preferred",
    };
    let line = properties.first().map_or(0, |property| property.line);
    let (mode, line) = mode.unwrap_or((legacy_mode.into(), line));
    if mode.starts_with("verify") {
        notes.add(line, "for a certificate from an authority of your own, add `ca_file`");
    }
    // The second name in each arm is MariaDB's.
    Ok(match &*mode {
        "disabled" | "disable" => "?require_ssl=false",
        "preferred" => "",
        "required" | "trust" => "?require_ssl=true&verify_ca=false&verify_identity=false",
        "verify_ca" | "verify-ca" => "?require_ssl=true&verify_identity=false",
        "verify_identity" | "verify-full" => "?require_ssl=true",
        _ => {
            let known = "DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY";
            return fail_at(line, format!("the JDBC property sslMode must be {known}"));
        }
    })
}

/// Translates a Java time zone, in which an offset may be written `GMT+8` or `UTC+08:00`.
pub fn toml_time_zone(zone: &str) -> String {
    let offset = zone.strip_prefix("GMT").or_else(|| zone.strip_prefix("UTC")).unwrap_or(zone);
    // A + that was not escaped in a URL has been decoded as a space.
    match offset.replace(' ', "+").split_at_checked(1) {
        Some((sign @ ("+" | "-"), rest)) => {
            let (hours, minutes) = rest.split_once(':').unwrap_or((rest, ""));
            toml_string(&format!("{sign}{hours:0>2}{minutes}"))
        }
        _ => toml_string(zone),
    }
}

/// The part of a table pattern that matches only this name.
pub fn pattern_part(name: &str) -> String {
    let is_special = name.contains(['.', '*', '!']) || name.trim() != name;
    if is_special { format!("\"{name}\"") } else { name.into() }
}

/// Fails on a name with `{…}`, which the sink would treat as a template.
pub fn static_name(TableOption { name, value, line }: TableOption) -> SqlResult<String> {
    if value.replace("${", "").contains('{') {
        return fail_at(
            line,
            format!(
                "a '{name}' that depends on the row cannot be carried over; the route plugin does that"
            ),
        );
    }
    Ok(value)
}
