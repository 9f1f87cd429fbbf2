//! Plans what a pass mines, and proves that the logs hold all redo of that range. LogMiner itself
//! silently skips a gap.

use super::logs::{RedoLog, RedoThread};

/// What one pass is to read.
#[derive(Debug)]
pub struct MiningWindow {
    pub start: u64,
    pub end: u64,
    /// No redo can still appear below this, once the window is read.
    pub floor: u64,
    pub logs: Vec<RedoLog>,
    /// The window ends before the available redo does.
    pub is_partial: bool,
}

/// A range of redo that no available log holds.
#[derive(Debug, PartialEq)]
pub struct RedoGap {
    /// The first SCN that may be missing.
    pub scn: u64,
    pub text: String,
}

pub struct WindowRequest {
    pub start: u64,
    /// Where the last pass ended.
    pub reached: u64,
    pub end: u64,
    /// The size limit for the logs that go beyond `reached`.
    pub bytes: u64,
}

/// The thread's first gap from `start` on.
fn gap(thread: &RedoThread, start: u64) -> Option<RedoGap> {
    let missing = |sequence: u64, scn: u64| {
        let (number, scn) = (thread.number, scn.max(start));
        let text =
            format!("log {sequence} of thread {number}, with the redo from SCN {scn} on, is gone");
        Some(RedoGap { scn, text })
    };
    let mut previous: Option<&RedoLog> = None;
    for log in thread.logs.values() {
        match previous {
            Some(previous) if previous.sequence + 1 != log.sequence => {
                return missing(previous.sequence + 1, previous.next);
            }
            // After a restart, a log may begin above the end of the one before with nothing lost.
            None if log.first > start.max(thread.enabled_at)
                && thread.passed.map(|passed| passed + 1) != Some(log.sequence) =>
            {
                return missing(thread.passed.map_or(log.sequence - 1, |passed| passed + 1), start);
            }
            None if thread.passed.is_some_and(|passed| passed + 1 < log.sequence)
                && log.first > start =>
            {
                return missing(log.sequence - 1, start);
            }
            _ if log.archives.is_empty() && log.online.is_none() => {
                return missing(log.sequence, log.first);
            }
            _ => previous = Some(log),
        }
    }
    let (sequence, next) =
        previous.map_or((thread.passed.unwrap_or(0), start), |log| (log.sequence, log.next));
    match thread.ended {
        Some(ended) if ended <= next => None,
        None if next == u64::MAX => None,
        _ => missing(sequence + 1, next),
    }
}

pub fn first_gap(threads: &[RedoThread], start: u64) -> Option<RedoGap> {
    threads.iter().filter_map(|thread| gap(thread, start)).min_by_key(|gap| gap.scn)
}

/// Returns `None` if there is nothing to read yet. The redo before a gap is read first.
pub fn plan(
    threads: &[RedoThread],
    wanted: &WindowRequest,
) -> Result<Option<MiningWindow>, RedoGap> {
    let WindowRequest { start, reached, mut end, bytes } = *wanted;
    let open: Vec<&RedoThread> = threads.iter().filter(|thread| thread.ended.is_none()).collect();
    if open.len() > 1 {
        // Keeps the nodes' commits close to the order of their SCNs.
        let written = open.iter().filter_map(|thread| thread.last_redo).min();
        end = end.min(written.map_or(end, |scn| scn.saturating_sub(1)));
    }
    let wanted_end = end;
    match first_gap(threads, start).filter(|gap| gap.scn <= wanted_end) {
        Some(gap) if gap.scn <= reached.saturating_add(1) => return Err(gap),
        gap => end = gap.map_or(end, |gap| gap.scn - 1),
    }
    let mut logs: Vec<&RedoLog> = threads.iter().flat_map(|thread| thread.logs.values()).collect();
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
    Ok(Some(MiningWindow {
        start: start.max(first),
        end,
        floor: unarchived.fold(end + 1, u64::min),
        logs: logs.into_iter().cloned().collect(),
        is_partial: end < wanted_end,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = u64::MAX;

    /// Logs as `(sequence, first, next)`; one that ends `NOW` is online.
    fn thread(number: u32, logs: &[(u64, u64, u64)]) -> RedoThread {
        let log = |&(sequence, first, next): &(u64, u64, u64)| {
            let (archives, is_archived) = (vec![String::new()], next != NOW);
            let log =
                RedoLog { thread: number, sequence, first, next, bytes: 10, ..RedoLog::default() };
            (sequence, RedoLog { archives, is_archived, ..log })
        };
        RedoThread { number, logs: logs.iter().map(log).collect(), ..RedoThread::default() }
    }

    /// The window as `(start, end, floor)`, or the SCN of the gap.
    fn window(
        threads: &[RedoThread],
        start: u64,
        reached: u64,
        bytes: u64,
    ) -> Result<(u64, u64, u64), u64> {
        let window = plan(threads, &WindowRequest { start, reached, end: 900, bytes });
        window
            .map(Option::unwrap)
            .map(|window| (window.start, window.end, window.floor))
            .map_err(|gap| gap.scn)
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
    fn what_lies_before_a_gap_is_read_and_nothing_after_it() {
        let threads = [thread(1, &[(7, 100, 200), (9, 300, NOW)])];
        assert_eq!(window(&threads, 150, 150, 99), Ok((150, 199, 200)));
        assert_eq!(window(&threads, 150, 199, 99), Err(200));
        assert_eq!(window(&threads, 50, 50, 99), Err(50));
    }

    #[test]
    fn a_jump_in_scns_is_no_gap_where_the_sequences_follow() {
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
