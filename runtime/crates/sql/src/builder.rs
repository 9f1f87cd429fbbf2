//! The text of the pipeline file.

use std::fmt::Display;

use cdc_core::config::is_variable_name;

/// Begins a comment that says which line of the job the following lines come from.
const LINE_MARK: &str = "# From line ";

#[derive(Clone, Copy, PartialEq)]
pub enum Passwords {
    AsVariables,
    /// For a file that is never written.
    Inline,
}

pub struct Draft {
    passwords: Passwords,
    /// Each with the password that it stands for.
    variables: Vec<(String, String)>,
    sections: Vec<String>,
}

/// The lines of one section.
#[derive(Clone, Default, PartialEq)]
pub struct Keys(String);

impl Keys {
    /// `value` is TOML.
    pub fn set(&mut self, key: &str, value: impl Display) -> &mut Self {
        self.0 += &format!("{key} = {value}\n");
        self
    }
}

/// The line of the job that a draft's text comes from, if that begins with such a comment.
pub fn marked_line(text: &str) -> Option<usize> {
    text.strip_prefix(LINE_MARK)?.lines().next()?.parse().ok()
}

/// A string in which `${NAME}` stays a variable, as in jobs that a script fills in.
pub fn setting(text: &str) -> String {
    // JSON's escapes are TOML's too, and unlike the library's own they keep it on one line.
    serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// A string that means just what it says.
pub fn text(text: &str) -> String {
    setting(&text.replace("${", "$${"))
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", items.into_iter().collect::<Vec<_>>().join(", "))
}

/// An inline table. Only values have variables.
pub fn pairs<'p>(pairs: impl IntoIterator<Item = (&'p str, &'p str)>) -> String {
    let pair = |(key, value): (&str, &str)| {
        let is_bare =
            !key.is_empty() && key.bytes().all(|own| own.is_ascii_alphanumeric() || own == b'_');
        format!("{} = {}", if is_bare { key.into() } else { setting(key) }, text(value))
    };
    format!("{{ {} }}", pairs.into_iter().map(pair).collect::<Vec<_>>().join(", "))
}

impl Draft {
    pub fn new(passwords: Passwords) -> Self {
        Self { passwords, variables: Vec::new(), sections: Vec::new() }
    }

    pub fn add(&mut self, line: u64, heading: &str, keys: &Keys) {
        self.sections.push(format!("{LINE_MARK}{line}\n{heading}\n{}", keys.0));
    }

    /// `variable` stands for it, with a number if that is another's.
    pub fn password(&mut self, variable: &str, password: &str) -> String {
        let name = password.strip_prefix("${").and_then(|own| own.strip_suffix('}'));
        if name.is_some_and(is_variable_name) {
            return setting(password);
        }
        if self.passwords == Passwords::Inline {
            return text(password);
        }
        let alike: Vec<_> =
            self.variables.iter().filter(|(own, _)| own.starts_with(variable)).collect();
        let name = match alike.iter().find(|(_, own)| own == password) {
            Some((name, _)) => name.clone(),
            None => {
                let name = if alike.is_empty() {
                    variable.into()
                } else {
                    format!("{variable}_{}", alike.len() + 1)
                };
                self.variables.push_mut((name, password.into())).0.clone()
            }
        };
        setting(&format!("${{{name}}}"))
    }

    pub fn text(&self) -> String {
        self.sections.join("\n")
    }

    pub fn variables(&self) -> Vec<String> {
        self.variables.iter().map(|(name, _)| name.clone()).collect()
    }
}
