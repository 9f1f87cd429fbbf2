use std::cell::RefCell;

use proptest::prelude::*;

use super::*;
use crate::host::{Entry, Host};
use crate::index::{complete, lines};
use crate::memory_host::expand;
use crate::{Event, Op, Row, Value};

const INPUT: &str = concat!(
    r#"{"op":"u","schema":"S","table":"T","key":["A"],"before":{"A":4,"B":"é\n"},"after":{"A":-0.5e1,"B":{"x": [1]}},"source":{"n":1}}"#,
    "\n",
    r#"{"op":"c","schema":"S","table":"T","key":["A"],"before":null,"after":{"A":12,"B":34},"source":{"n":2},"ts_ms":5}"#,
    "\n",
    r#"{"op":"d","schema":"","table":"U","key":[],"before":{"C":null},"after":null}"#,
    "\n",
    r#"{"op":"r","schema":"S","table":"T","key":["A"],"before":null,"after":{"A":1,"say \"B\"":true}}"#,
    "\n",
    r#"{"op":"u","schema":"S","table":"T","key":["A"],"before":null,"after":{"A":7}}"#,
    "\n",
    r#"{"table":"T", "op":"c", "after":{"A":9,"B":9}}"#,
    "\n",
);

#[derive(Default)]
struct Pieces(RefCell<Vec<(String, Vec<u32>)>>);

impl Host for Pieces {
    fn emit(&self, text: &str, edits: &[u32]) {
        self.0.borrow_mut().push((text.into(), edits.into()));
    }

    fn event_index(&self) -> Vec<u32> {
        Vec::new()
    }

    fn get(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn get_many(&self, _: &[Vec<u8>]) -> Vec<Option<Vec<u8>>> {
        Vec::new()
    }

    fn write(&self, _: &[u8]) {}

    fn scan(&self, _: &[u8], _: Option<&[u8]>, _: u32) -> Vec<Entry> {
        Vec::new()
    }

    fn clear(&self, _: &[u8], _: Option<&[u8]>) {}
}

fn change<'a>(event: &mut Event<'a>, line: &'a str, choice: u8) {
    let mut each = |change: &dyn Fn(&mut Row<'a>)| {
        event.before.iter_mut().chain(&mut event.after).for_each(change)
    };
    match choice {
        0 => each(&|row| row.set("B", 56)),
        1 => each(&|row| row.set("new\\", "\u{1}")),
        2 => each(&|row| row.rename("A", "Z")),
        3 => each(&|row| drop(row.remove("B"))),
        4 => each(&|row| row.set("B", Value::parse(line).unwrap())),
        5 => each(&|row| row.set("B", Value::parse(&line[6..9]).unwrap_or(Value::NULL))),
        6 => each(&|row| row.set("B", "x".repeat(70_000))),
        7 => event.after.iter_mut().for_each(|row| row.set("only", 1)),
        8 if event.op == Op::Update => std::mem::swap(&mut event.before, &mut event.after),
        9 if event.op == Op::Update => (event.op, event.before) = (Op::Create, None),
        10 => event.table = "U".into(),
        11 => event.set_presumed(),
        12 => each(&|row| row.retain(|_| false)),
        _ => {}
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn edits_give_the_lines_that_the_events_would(
        steps in prop::collection::vec((0..6_usize, [0..20_u8, 0..40], 0..10_u8), 0..30),
    ) {
        let index = complete(INPUT, &[]);
        let input: Vec<_> = lines(INPUT, &index).collect();
        let (mut writer, host, mut expected) = (EditWriter::default(), Pieces::default(), String::new());
        for (number, choices, then) in steps {
            let line = input[number];
            #[allow(unsafe_code)]
            // SAFETY: the index is that of these lines.
            let mut event = unsafe { Event::of_line(line) }.unwrap();
            let mut parsed = Event::parse(line.text).unwrap();
            writer.set_input(number as u32, line, &event);
            for choice in choices {
                change(&mut event, line.text, choice);
                change(&mut parsed, line.text, choice);
            }
            if event.op.fits(event.before.is_some(), event.after.is_some()) {
                parsed.write_line(&mut expected);
                writer.push(&event);
            }
            match then {
                0 => writer.flush(&host),
                1 => [&mut expected, &mut writer.text].into_iter().for_each(|text| text.push('\n')),
                _ => {}
            }
        }
        writer.flush(&host);
        let expand = |(text, edits): &(String, Vec<u32>)| expand(text, edits, input.iter().copied()).unwrap();
        prop_assert_eq!(host.0.take().iter().map(expand).collect::<String>(), expected);
    }

    #[test]
    fn no_words_give_an_invalid_event_or_a_wrong_record(
        op in prop::sample::select(&b"rcudts"[..]),
        number in 0..7_u32,
        words in prop::collection::vec(prop_oneof![Just(0), (50..130_u32, 0..9_u32).prop_map(|(at, length)| at << 16 | (at + length))], 0..5),
        text in r#"(1,|"a",|null,|[\[\]{}:,"\\ 1é\n]){0,5}"#,
    ) {
        let (index, edits) = (complete(INPUT, &[]), [vec![u32::from(op), number], words].concat());
        let (mut reader, mut buffer) = (EditReader::new(&text, &edits, lines(INPUT, &index)), LineBuffer::default());
        let layout = Layout::new(("S", "T"), ["A"].into_iter(), ["A"].into_iter());
        if let Ok(Some(Edit::Change(change))) = reader.next_edit()
            && let Ok(line) = reader.write(&change, (&layout, usize::MAX), &mut buffer)
        {
            prop_assert!(Event::parse(line.text).is_ok() && layout.fits(line, &[]), "{}", line.text);
            prop_assert_eq!(line.record, &complete(line.text, &[])[1..]);
        }
    }
}

#[test]
fn only_compact_changes_with_plain_names_have_a_record() {
    let index = complete(INPUT, &[]);
    let has_records: Vec<_> = lines(INPUT, &index).map(|line| line.has_record()).collect();
    assert_eq!(has_records, [true, true, true, false, true, false]);
}

#[test]
fn what_is_left_alone_is_not_written_again() {
    let (index, host) = (complete(INPUT, &[]), Pieces::default());
    let (mut writer, line) = (EditWriter::default(), lines(INPUT, &index).nth(1).unwrap());
    let mut event = Event::parse(line.text).unwrap();
    writer.set_input(1, line, &event);
    writer.push(&event);
    change(&mut event, line.text, 0);
    (0..2).for_each(|_| writer.push(&event));
    writer.flush(&host);
    let example = line.text.replace("34", "56");
    let (text, edits) = host.0.take().remove(0);
    assert_eq!(text, format!("{example}\n56,"));
    assert_eq!(edits, [2, 1, 1, example.len() as u32 + 1, u32::from(b'c'), 1, 74 << 16 | 76, 0]);
}

#[test]
fn a_few_words_cannot_make_a_line_past_the_limit() {
    let (index, mut edits) = (complete(INPUT, &[]), vec![u32::from(b'c'), 1]);
    edits.extend([74 << 16 | 76; 1000]);
    let layout = Layout::new(("S", "T"), [].into_iter(), ["A"; 1000].into_iter());
    let mut reader = EditReader::new("", &edits, lines(INPUT, &index));
    let Ok(Some(Edit::Change(change))) = reader.next_edit() else { panic!("no change") };
    let error = reader.write(&change, (&layout, 500), &mut LineBuffer::default()).err().unwrap();
    assert!(error.to_string().contains("too large"));
}
