//! Stamps each new row with the plugin's version and, if it keeps state, with a running count.

use std::hint::black_box;

use plugin_sdk::{Column, Event, Op, Output, Result, Setup, State, Traits, Transform, Type};

/// Tests make other versions by changing its last byte in the compiled file.
static VERSION: [u8; 15] = *b"STAMP-VERSION-A";

#[derive(serde::Deserialize)]
struct Stamp {
    fingerprint: Option<String>,
}

impl Transform for Stamp {
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self> {
        Ok(config)
    }

    fn traits(&self) -> Traits {
        self.fingerprint.as_ref().map(Traits::stateful).unwrap_or_default()
    }

    fn event(&mut self, mut event: Event, out: &mut Output, state: &mut State) -> Result<()> {
        if event.op == Op::Shape {
            let mut shape = event.shape()?;
            shape.columns.push(Column::new("V", Type::Text));
            shape
                .columns
                .extend(self.fingerprint.as_ref().map(|_| Column::new("N", Type::Integer)));
            event.set_shape(&shape)?;
        }
        if let Some(row) = &mut event.after {
            row.set("V", str::from_utf8(&black_box(&VERSION)[14..])?);
            if self.fingerprint.is_some() {
                let earlier = state.get(b"count").and_then(|bytes| bytes.try_into().ok());
                let count = earlier.map_or(0, u64::from_be_bytes) + 1;
                state.put("count", count.to_be_bytes());
                row.set("N", count);
            }
        }
        out.emit(&event);
        Ok(())
    }
}

plugin_sdk::export!(Stamp);
