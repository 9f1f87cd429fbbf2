//! Tells which values a foreign key takes as equal. Text is compared by the weights that the server
//! gives it under the column's collation.

use std::collections::HashMap;
use std::mem::discriminant;

use anyhow::{Context, Result};
use cdc_mysql_client::{quote_identifier, text_literal};
use mysql_async::Row;
use xxhash_rust::xxh3::xxh3_128;

use crate::schema::{ColumnDefinition, ColumnType, StringStorage};
use crate::server::{Server, Session, charset_of};

const TEXTS_PER_QUERY: usize = 500;
/// For each collation.
const MAX_REMEMBERED_BYTES: usize = 8 << 20;
const DIGEST_BYTES: usize = 16;

/// What the server has said so far, by collation.
#[derive(Default)]
pub struct Weights(HashMap<String, CollationWeights>);

struct CollationWeights {
    /// The weight of a space, if the collation ignores spaces at the end.
    padding: Option<Vec<u8>>,
    /// By printable ASCII character, if any text of those weighs what its characters do.
    ascii: Option<Vec<Vec<u8>>>,
    remembered: HashMap<String, Vec<u8>>,
    remembered_bytes: usize,
}

pub struct Matcher<'m> {
    pub weights: &'m mut Weights,
    pub server: &'m Server,
    pub session: &'m mut Session,
}

impl Matcher<'_> {
    /// Bytes that two lists of JSON values share only if they are equal, and that begin no other
    /// list's. None if a value is NULL, which matches nothing.
    pub fn key<'v>(
        &mut self,
        values: impl Iterator<Item = (&'v ColumnDefinition, &'v str)>,
    ) -> Result<Option<Vec<u8>>> {
        let mut key = vec![0];
        for (column, json) in values {
            let weight = match &column.collation {
                _ if json == "null" => return Ok(None),
                Some(collation) => {
                    Some(self.weight(collation, &serde_json::from_str::<String>(json)?)?)
                }
                None => None,
            };
            let bytes = weight.as_deref().unwrap_or(json.as_bytes());
            key.extend(
                itoa::Buffer::new()
                    .format(bytes.len())
                    .bytes()
                    .chain([b':'])
                    .chain(bytes.iter().copied()),
            );
        }
        if key.len() > DIGEST_BYTES {
            return Ok(Some([&[u8::MAX][..], &xxh3_128(&key).to_be_bytes()].concat()));
        }
        key[0] = key.len() as u8;
        Ok(Some(key))
    }

    /// Asks for many values' weights at once, which [`key`](Self::key) would ask for one by one.
    pub fn prepare<'v>(
        &mut self,
        column: &ColumnDefinition,
        values: impl Iterator<Item = &'v str>,
    ) -> Result<()> {
        let Some(collation) = &column.collation else { return Ok(()) };
        let texts: Vec<String> =
            values.filter_map(|json| serde_json::from_str(json).ok()).collect();
        self.learn(collation, texts.iter().map(String::as_str)).map(drop)
    }

    fn weight(&mut self, collation: &str, text: &str) -> Result<Vec<u8>> {
        let known = self.learn(collation, [text].into_iter())?;
        let mut weight = known.weight(text).context("the server gives a text no weight")?;
        // Some other characters weigh as much as a space.
        while let Some(space) =
            known.padding.as_ref().filter(|space| !space.is_empty() && weight.ends_with(space))
        {
            weight.truncate(weight.len() - space.len());
        }
        Ok(weight)
    }

    fn learn<'t>(
        &mut self,
        collation: &str,
        texts: impl Iterator<Item = &'t str>,
    ) -> Result<&CollationWeights> {
        let Self { weights, server, session } = self;
        if !weights.0.contains_key(collation) {
            weights.0.insert(collation.into(), CollationWeights::read(collation, server, session)?);
        }
        let known = weights.0.get_mut(collation).context("a collation is missing")?;
        if known.remembered_bytes > MAX_REMEMBERED_BYTES {
            (known.remembered, known.remembered_bytes) = Default::default();
        }
        let mut unknown: Vec<&str> =
            texts.map(|text| known.trimmed(text)).filter(|text| !known.has(text)).collect();
        unknown.sort_unstable();
        unknown.dedup();
        for (text, weight) in unknown.iter().zip(ask_weights(collation, &unknown, server, session)?)
        {
            known.remembered_bytes += text.len() + weight.len() + 2 * size_of::<String>();
            known.remembered.insert((*text).into(), weight);
        }
        Ok(known)
    }
}

impl CollationWeights {
    fn read(collation: &str, server: &Server, session: &mut Session) -> Result<Self> {
        let singles: Vec<String> = (' '..='~').map(String::from).collect();
        let pairs: Vec<String> =
            singles.iter().flat_map(|a| singles.iter().map(move |b| format!("{a}{b}"))).collect();
        let (ascii, of_pairs) = (
            ask_weights(collation, &singles, server, session)?,
            ask_weights(collation, &pairs, server, session)?,
        );
        // That fails where two letters sort as one, and where accents or case come after the letters.
        let adds_up =
            ascii.iter().flat_map(|a| ascii.iter().map(move |b| [&**a, b].concat())).eq(of_pairs);
        let [bare, spaced] = ["a", "a "].map(collator(collation, server));
        let pads: bool = session.row(&format!("SELECT {bare} = {spaced}"))?;
        let (padding, (remembered, remembered_bytes)) =
            (ascii.first().cloned().filter(|_| pads), Default::default());
        Ok(Self { padding, ascii: adds_up.then_some(ascii), remembered, remembered_bytes })
    }

    fn trimmed<'t>(&self, text: &'t str) -> &'t str {
        if self.padding.is_some() { text.trim_end_matches(' ') } else { text }
    }

    fn has(&self, text: &str) -> bool {
        (self.ascii.is_some() && is_printable_ascii(text)) || self.remembered.contains_key(text)
    }

    fn weight(&self, text: &str) -> Option<Vec<u8>> {
        let text = self.trimmed(text);
        match self.ascii.as_ref().filter(|_| is_printable_ascii(text)) {
            Some(ascii) => Some(
                text.bytes().flat_map(|byte| &ascii[usize::from(byte - b' ')]).copied().collect(),
            ),
            None => self.remembered.get(text).cloned(),
        }
    }
}

fn is_printable_ascii(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

fn ask_weights(
    collation: &str,
    texts: &[impl AsRef<str>],
    server: &Server,
    session: &mut Session,
) -> Result<Vec<Vec<u8>>> {
    let mut weights = Vec::new();
    for texts in texts.chunks(TEXTS_PER_QUERY) {
        let collated = collator(collation, server);
        let list: Vec<_> = texts
            .iter()
            .map(|text| format!("WEIGHT_STRING({}) w", collated(text.as_ref())))
            .collect();
        let row: Row = session.row(&format!("SELECT {}", list.join(", ")))?;
        for index in 0..texts.len() {
            let weight = row.get_opt(index).and_then(Result::ok);
            weights.push(
                weight.with_context(|| {
                    format!("the server gives a text no weight under {collation}")
                })?,
            );
        }
    }
    Ok(weights)
}

/// Makes the SQL for a text in this collation.
fn collator(collation: &str, server: &Server) -> impl Fn(&str) -> String + use<> {
    let name = server.resolve_collation(None, Some(collation));
    let [charset, collation] =
        [charset_of(collation), name.as_deref().unwrap_or(collation)].map(quote_identifier);
    move |text| format!("CONVERT({} USING {charset}) COLLATE {collation}", text_literal(text))
}

/// InnoDB compares stored bytes. So it lets some columns refer to each other whose JSON differs.
pub fn can_match(parent: &ColumnDefinition, child: &ColumnDefinition) -> bool {
    use ColumnType::*;
    match (&parent.kind, &child.kind) {
        (Enum { .. }, Enum { .. }) | (Set { .. }, Set { .. }) => {
            parent.labels.starts_with(&child.labels) || child.labels.starts_with(&parent.labels)
        }
        (one @ (Text { .. } | Bytes { .. }), other) => discriminant(one) == discriminant(other),
        (one, other) => one == other,
    }
}

/// The JSON that a child gets for its parent's new value. None where padding or a label may make
/// it differ.
pub fn cascaded_value(
    json: &str,
    parent: &ColumnDefinition,
    child: &ColumnDefinition,
) -> Option<String> {
    use ColumnType::*;
    use StringStorage::Fixed;
    match (&parent.kind, &child.kind) {
        (_, Text { form: Fixed, .. }) if json != "null" => {
            Some(format!("{}\"", json.strip_suffix('"')?.trim_end_matches(' ')))
        }
        (Text { form: Fixed, .. }, _) | (_, Bytes { form: Fixed, .. })
            if json != "null" && parent.kind != child.kind =>
        {
            None
        }
        _ => child.labels.starts_with(&parent.labels).then(|| json.into()),
    }
}
