//! Does what each row's DO column says.

use std::hint::black_box;

use plugin_sdk::{Event, NoConfig, Output, Result, Setup, State, Traits, Transform, bail};

struct Unruly;

impl Transform for Unruly {
    type Config = NoConfig;

    fn new(_: NoConfig, _: &Setup) -> Result<Self> {
        Ok(Self)
    }

    fn traits(&self) -> Traits {
        Traits::stateful("1")
    }

    fn event(&mut self, mut event: Event, out: &mut Output, state: &mut State) -> Result<()> {
        let mut copies = 1;
        if let Some(row) = &mut event.after {
            let count = state.get(b"count").map_or(1, |count| count[0] + 1);
            state.put("count", [count]);
            row.set("COUNT", i64::from(count));
            match &*row.get::<String>("DO")? {
                "fail" => bail!("it was told to"),
                "panic" => panic!("it was told to"),
                "loop" => while black_box(true) {},
                "grow" => loop {
                    black_box(vec![1_u8; 1 << 20].leak());
                },
                "lose key" => drop(row.remove("ID")),
                "multiply" => copies = 300_000,
                _ => {}
            }
        }
        (0..copies).for_each(|_| out.emit(&event));
        Ok(())
    }
}

plugin_sdk::export!(Unruly);
