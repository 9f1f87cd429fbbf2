//! What the connectors' options have in common.

use super::draft::{Draft, Keys, setting};
use super::options::{Given, Options};
use super::{Outcome, Remarks, refuse};

/// Those of MySQL's JDBC driver that change no row.
const NEEDLESS_PROPERTIES: [&str; 16] = [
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
    "rewritebatchedstatements",
    "servertimezone",
    "sockettimeout",
    "tinyint1isbit",
    "useserverprepstmts",
    "useunicode",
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
    pub fn strip<'u>(&mut self, address: &'u str) -> &'u str {
        let Some((login, rest)) = address.rsplit_once('@') else { return address };
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let decoded = |own| percent_encoding::percent_decode_str(own).decode_utf8_lossy().into();
        self.user.get_or_insert_with(|| decoded(user));
        self.password.get_or_insert_with(|| decoded(password));
        rest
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
    let mut needs_tls = false;
    for Given { name, value, line } in properties {
        match (&*name.to_lowercase(), &*value.trim().to_lowercase()) {
            ("usessl" | "requiressl" | "verifyservercertificate", "false")
            | ("sslmode", "disabled") => {}
            ("usessl" | "requiressl" | "verifyservercertificate" | "sslmode", _) => {
                remarks.note(*line, "the server's certificate is checked; for an authority of your own, add `ca_file`");
                needs_tls = true;
            }
            (own, _) if NEEDLESS_PROPERTIES.contains(&own) => {
                remarks.note(*line, format!("the JDBC property {name} is needless here"))
            }
            _ => return refuse(*line, format!("the JDBC property {name} cannot be carried over")),
        }
    }
    Ok(if needs_tls { "?require_ssl=true" } else { "" })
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
