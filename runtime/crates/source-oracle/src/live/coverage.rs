//! Proves that the logs hold all redo of a range. LogMiner itself passes over a hole in silence.

use super::logs::{Log, Thread};

/// What one pass is to read.
#[derive(Debug)]
pub struct Window {
    pub start: u64,
    pub end: u64,
    /// No redo can still appear below this, once the window is read.
    pub floor: u64,
    pub logs: Vec<Log>,
    /// It stops short of what there is to read.
    pub is_cut: bool,
}

/// Redo that is not there.
#[derive(Debug, PartialEq)]
pub struct Hole {
    /// The first SCN that may be in it.
    pub scn: u64,
    pub text: String,
}

pub struct Wish {
    pub start: u64,
    /// Where the last pass ended.
    pub reached: u64,
    pub end: u64,
    /// Of logs that go on beyond `reached`.
    pub bytes: u64,
}

/// The thread's first hole from `start` on.
fn hole(thread: &Thread, start: u64) -> Option<Hole> {
    let lost = |sequence: u64, scn: u64| {
        let (number, scn) = (thread.number, scn.max(start));
        let text =
            format!("log {sequence} of thread {number}, with the redo from SCN {scn} on, is gone");
        Some(Hole { scn, text })
    };
    let mut previous: Option<&Log> = None;
    for log in thread.logs.values() {
        match previous {
            Some(previous) if previous.sequence + 1 != log.sequence => {
                return lost(previous.sequence + 1, previous.next);
            }
            // After a restart, a log may begin above the end of the one before with nothing lost.
            None if log.first > start.max(thread.enabled_at)
                && thread.passed.map(|passed| passed + 1) != Some(log.sequence) =>
            {
                return lost(thread.passed.map_or(log.sequence - 1, |passed| passed + 1), start);
            }
            None if thread.passed.is_some_and(|passed| passed + 1 < log.sequence)
                && log.first > start =>
            {
                return lost(log.sequence - 1, start);
            }
            _ if log.archives.is_empty() && log.online.is_none() => {
                return lost(log.sequence, log.first);
            }
            _ => previous = Some(log),
        }
    }
    let (sequence, next) =
        previous.map_or((thread.passed.unwrap_or(0), start), |log| (log.sequence, log.next));
    match thread.ended {
        Some(ended) if ended <= next => None,
        None if next == u64::MAX => None,
        _ => lost(sequence + 1, next),
    }
}

pub fn first_hole(threads: &[Thread], start: u64) -> Option<Hole> {
    threads.iter().filter_map(|thread| hole(thread, start)).min_by_key(|hole| hole.scn)
}

/// `None` where there is nothing to read yet. What lies before a hole is read first.
pub fn plan(threads: &[Thread], wish: &Wish) -> Result<Option<Window>, Hole> {
    let Wish { start, reached, mut end, bytes } = *wish;
    let open: Vec<&Thread> = threads.iter().filter(|thread| thread.ended.is_none()).collect();
    if open.len() > 1 {
        // Keeps the nodes' commits close to the order of their SCNs.
        let written = open.iter().filter_map(|thread| thread.last_redo).min();
        end = end.min(written.map_or(end, |scn| scn.saturating_sub(1)));
    }
    let wished = end;
    match first_hole(threads, start).filter(|hole| hole.scn <= wished) {
        Some(hole) if hole.scn <= reached.saturating_add(1) => return Err(hole),
        hole => end = hole.map_or(end, |hole| hole.scn - 1),
    }
    let mut logs: Vec<&Log> = threads.iter().flat_map(|thread| thread.logs.values()).collect();
    logs.sort_by_key(|log| log.next);
    let (behind, ahead) = logs.split_at(logs.partition_point(|log| log.next - 1 <= reached));
    // An open transaction makes each pass read again from its start, so the window grows with that.
    let mut left = bytes.max(behind.iter().map(|log| log.bytes).sum());
    for log in ahead {
        left = left.saturating_sub(log.bytes);
        if left == 0 {
            end = end.min(log.next - 1);
            break;
        }
    }
    logs.retain(|log| log.first <= end);
    let Some(first) = logs.iter().map(|log| log.first).min().filter(|_| end >= reached.max(start))
    else {
        return Ok(None);
    };
    let unarchived = logs.iter().filter(|log| !log.is_archived).map(|log| log.first);
    Ok(Some(Window {
        start: start.max(first),
        end,
        floor: unarchived.fold(end + 1, u64::min),
        logs: logs.into_iter().cloned().collect(),
        is_cut: end < wished,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = u64::MAX;

    /// Logs as `(sequence, first, next)`; one that ends `NOW` is online.
    fn thread(number: u32, logs: &[(u64, u64, u64)]) -> Thread {
        let log = |&(sequence, first, next): &(u64, u64, u64)| {
            let (archives, is_archived) = (vec![String::new()], next != NOW);
            let log = Log { thread: number, sequence, first, next, bytes: 10, ..Log::default() };
            (sequence, Log { archives, is_archived, ..log })
        };
        Thread { number, logs: logs.iter().map(log).collect(), ..Thread::default() }
    }

    /// As `(start, end, floor)`, or the SCN of the hole.
    fn window(
        threads: &[Thread],
        start: u64,
        reached: u64,
        bytes: u64,
    ) -> Result<(u64, u64, u64), u64> {
        let window = plan(threads, &Wish { start, reached, end: 900, bytes });
        window
            .map(Option::unwrap)
            .map(|own| (own.start, own.end, own.floor))
            .map_err(|hole| hole.scn)
    }

    #[test]
    fn the_floor_stays_in_the_log_that_is_not_archived() {
        let threads = [thread(1, &[(7, 100, 200), (8, 200, 300), (9, 300, NOW)])];
        assert_eq!(window(&threads, 150, 150, 99), Ok((150, 900, 300)));
        assert_eq!(window(&threads, 150, 150, 1), Ok((150, 199, 200)));
        // A transaction that pins the start does not stop the window.
        assert_eq!(window(&threads, 150, 199, 1), Ok((150, 299, 300)));
    }

    #[test]
    fn what_lies_before_a_hole_is_read_and_nothing_after_it() {
        let threads = [thread(1, &[(7, 100, 200), (9, 300, NOW)])];
        assert_eq!(window(&threads, 150, 150, 99), Ok((150, 199, 200)));
        assert_eq!(window(&threads, 150, 199, 99), Err(200));
        assert_eq!(window(&threads, 50, 50, 99), Err(50));
    }

    #[test]
    fn a_gap_in_scns_is_no_hole_where_the_sequences_follow() {
        let mut threads = [thread(1, &[(8, 250, NOW)])];
        assert_eq!(window(&threads, 200, 200, 99), Err(200));
        threads[0].passed = Some(7);
        assert_eq!(window(&threads, 200, 200, 99), Ok((250, 900, 250)));
    }

    #[test]
    fn every_thread_counts_from_when_it_was_enabled_until_it_closed() {
        let mut threads = [thread(1, &[(7, 100, NOW)]), thread(2, &[(1, 400, 500)])];
        assert_eq!(window(&threads, 150, 150, 99), Err(150));
        threads[1].enabled_at = 400;
        assert_eq!(window(&threads, 150, 499, 99), Err(500));
        threads[1].ended = Some(600);
        assert_eq!(window(&threads, 150, 499, 99), Err(500));
        threads[1].ended = Some(500);
        assert_eq!(window(&threads, 150, 499, 99), Ok((150, 900, 100)));
    }
}
