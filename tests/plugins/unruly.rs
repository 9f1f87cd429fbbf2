//! Does what each row's DO column says.

use std::hint::black_box;

use plugin_sdk::guest::cdc_run::plugin::host;
use plugin_sdk::{
    Column, Event, Level, Op, Output, Result, Scan, Setup, Shape, State, Traits, Transform, Type,
    bail, log,
};

#[derive(serde::Deserialize)]
struct Unruly {
    #[serde(default)]
    stateful: bool,
    /// It allows shards, and counts the rows of each action.
    #[serde(default)]
    shards: bool,
    /// It counts its shapes in its state.
    #[serde(default)]
    versions: bool,
    #[serde(skip)]
    version: u8,
    /// It counts its shapes in memory, and names a new column after the count.
    #[serde(default)]
    remembers: bool,
    #[serde(skip)]
    held: Vec<String>,
}

impl Transform for Unruly {
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self> {
        Ok(config)
    }

    fn traits(&self) -> Traits {
        match (self.stateful, self.shards) {
            (true, true) => Traits::stateful("1").allows_shards(),
            (true, false) => Traits::stateful("1"),
            (false, _) => Traits::default(),
        }
    }

    fn event(&mut self, mut event: Event, out: &mut Output, state: &mut State) -> Result<()> {
        let Some(row) = &mut event.after else {
            if event.op == Op::Truncate
                || (event.op == Op::Shape && event.shape()?.exact("BAD").is_some())
            {
                bail!("it takes no such event");
            }
            if self.remembers && event.op == Op::Shape {
                let mut shape = event.shape()?;
                self.version += 1;
                shape.columns.push(Column::new(&format!("V{}", self.version), Type::Integer));
                event.set_shape(&shape)?;
            }
            if self.versions && event.op == Op::Shape {
                self.version = increment(b"version", state);
            }
            out.emit(&event);
            return Ok(());
        };
        let action = row.get::<String>("DO")?;
        if self.stateful {
            let key = if self.shards { &action } else { "count" };
            row.set("COUNT", i64::from(increment(key.as_bytes(), state)) + i64::from(self.version));
        }
        if self.remembers && self.version > 1 {
            row.set(&format!("V{}", self.version), 1);
        }
        match &*action {
            "fail" => bail!("it was told to"),
            "panic" => panic!("it was told to"),
            "loop" => while black_box(true) {},
            "grow" => loop {
                black_box(vec![1_u8; 1 << 20].leak());
            },
            "leak" => drop(black_box(vec![1_u8; 10 << 20].leak())),
            "recurse" => drop(black_box(descend(black_box(30_000)))),
            "lose key" => drop(row.remove("ID")),
            "multiply" => (1..300_000).for_each(|_| out.emit(&event)),
            "emit, fail" => {
                row.set("STRAY", 1);
                (0..3000).for_each(|_| out.emit(&event));
                bail!("it has emitted first");
            }
            "add" => row.set("STRAY", 2),
            "bad json" => host::emit(b"{\"op\":\"c\",\n"),
            "bad event" => host::emit(b"{\"op\":\"d\",\"table\":\"T\",\"after\":{}}\n"),
            "bad text" => host::emit(b"\xff\n"),
            "bookmark" => host::emit(b"\n"),
            "shapes" => loop {
                let columns = vec![Column::new("ID", Type::Integer)];
                out.emit(&Event::of_shape(&Shape::new(event.table_name(), Vec::new(), columns))?);
            },
            "chatter" => (0..100_000).for_each(|_| log(Level::Info, "one\nERROR \x1b[2Jforged")),
            "big value" => state.put("big", vec![0; 2 << 20]),
            "hoard" => (0..u64::MAX).for_each(|key| state.put(key.to_be_bytes(), [0; 100])),
            "rescan" => loop {
                state.next_page(&mut Scan::prefix(b""));
            },
            "scan" => row.set(
                "COUNT",
                state.next_page(&mut Scan::prefix(b"")).map(|page| page.len() as i64),
            ),
            "peek" => row.set("COUNT", state.get(b"own 0").map(|count| i64::from(count[0]))),
            _ if action.starts_with("hold") => {
                self.held.push(String::new());
                self.held.last_mut().into_iter().for_each(|line| event.write_line(line));
                return Ok(());
            }
            "big read" => {
                state.put("big", vec![0; 1 << 20]);
                state.get_many(&vec![b"big".to_vec(); 100_000]);
            }
            _ => {}
        }
        out.emit(&event);
        Ok(())
    }

    fn end_of_call(&mut self, out: &mut Output, _: &mut State) -> Result<()> {
        self.held
            .drain(..)
            .try_for_each(|line| Event::parse(line.trim_end()).map(|event| out.emit(&event)))
    }
}

fn increment(key: &[u8], state: &mut State) -> u8 {
    let count = state.get(key).map_or(1, |count| count[0].wrapping_add(1));
    state.put(key, [count]);
    count
}

/// It has no variable in memory, so it uses only the engine's stack.
#[inline(never)]
fn descend(depth: u32) -> u32 {
    if depth == 0 { 1 } else { descend(depth - 1).rotate_left(depth) ^ depth }
}

plugin_sdk::export!(Unruly);
