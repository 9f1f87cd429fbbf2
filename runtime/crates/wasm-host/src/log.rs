//! A plugin's way into the log, which it can neither flood nor forge.

use std::time::{Duration, Instant};

use tracing::{debug, enabled, error, info, warn};

use crate::sandbox::Level;

const LONGEST_LINE_CHARS: usize = 2000;
const SECOND: Duration = Duration::from_secs(1);

pub struct Log {
    name: String,
    rate: u32,
    second_began: Instant,
    /// Those of this second, dropped ones too.
    lines: u32,
}

impl Log {
    pub fn new(name: &str, rate: u32) -> Self {
        Self { name: name.to_owned(), rate, second_began: Instant::now(), lines: 0 }
    }

    pub fn write(&mut self, level: Level, message: &str) {
        if self.rate == 0 || (level == Level::Debug && !enabled!(tracing::Level::DEBUG)) {
            return;
        }
        if self.second_began.elapsed() >= SECOND {
            (self.second_began, self.lines) = (Instant::now(), 0);
        }
        let (name, rate, earlier) = (&self.name, self.rate, self.lines);
        self.lines = earlier.saturating_add(1);
        match level {
            _ if earlier > rate => {}
            _ if earlier == rate => warn!(
                "transform {name} logs more than {rate} lines a second, and the rest are dropped; \
                 to see them, raise limits.log_rate"
            ),
            Level::Debug => debug!("transform {name}: {}", printable(message)),
            Level::Info => info!("transform {name}: {}", printable(message)),
            Level::Warn => warn!("transform {name}: {}", printable(message)),
            Level::Error => error!("transform {name}: {}", printable(message)),
        }
    }
}

/// A plugin's text as one line of bounded length, with no terminal codes.
pub fn printable(text: &str) -> String {
    let mut chars = text.trim().chars().map(|own| if own.is_control() { ' ' } else { own });
    let mut line: String = chars.by_ref().take(LONGEST_LINE_CHARS).collect();
    line.extend(chars.next().map(|_| '…'));
    line
}
