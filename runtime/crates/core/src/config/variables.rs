//! `${NAME}` and `${NAME:-default}` in the pipeline file's strings.

use anyhow::{Context, Result, bail};

/// Replaces each variable with its value, which is not read again. `$${` stands for `${`.
pub fn expand(text: &str, lookup: impl Fn(&str) -> Option<String>) -> Result<String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        expanded += before;
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let (inside, after) =
            after.split_once('}').context("a ${ has no }; write $${ to mean ${")?;
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(a, b)| (a, Some(b)));
        if !is_variable_name(name) {
            bail!("a variable is written ${{NAME}} or ${{NAME:-default}}; write $${{ to mean ${{");
        }
        let value = lookup(name).filter(|value| default.is_none() || !value.is_empty());
        let value = value.as_deref().or(default);
        expanded += value.with_context(|| format!("the environment variable {name} is not set"))?;
        rest = after;
    }
    Ok(expanded + rest)
}

pub fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> Result<String> {
        expand(text, |name| match name {
            "A" => Some("\"${B}".into()),
            "EMPTY" => Some(String::new()),
            _ => None,
        })
    }

    #[test]
    fn values_stay_text_and_defaults_fill_in() {
        assert_eq!(expanded("x${A}y${B:-h:1/XE}").unwrap(), "x\"${B}yh:1/XE");
        assert_eq!(expanded("${EMPTY}|${EMPTY:-d}|$${A}|$5").unwrap(), "|d|${A}|$5");
    }

    #[test]
    fn an_unset_variable_is_named() {
        assert_eq!(
            expanded("${B}").unwrap_err().to_string(),
            "the environment variable B is not set"
        );
        assert!(expanded("${A").is_err());
    }
}
