//! Retries with exponential backoff, for every source and sink.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Error, Result};
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tracing::{info, warn};

use crate::{RunContext, Stopped, message};

pub const FIRST_DELAY: Duration = Duration::from_millis(100);
pub const MAX_DELAY: Duration = Duration::from_secs(15);

/// The delays between tries, without end.
pub fn backoff(first: Duration, max: Duration) -> ExponentialBackoff {
    ExponentialBuilder::new().with_min_delay(first).with_max_delay(max).without_max_times().build()
}

/// Tries again after each of the `delays`, for as long as the error `may_pass`. It reports nothing, so
/// it is for short waits only.
pub async fn retry_briefly<T, E>(
    mut delays: impl Iterator<Item = Duration>,
    may_pass: impl Fn(&E) -> bool,
    mut attempt: impl AsyncFnMut() -> Result<T, E>,
) -> Result<T, E> {
    loop {
        let outcome = attempt().await;
        match delays.next().filter(|_| outcome.as_ref().is_err_and(&may_pass)) {
            Some(delay) => tokio::time::sleep(delay).await,
            None => return outcome,
        }
    }
}

/// The tries of one piece of work. Its outages show in the log and reach the observer.
pub struct Retry {
    run: RunContext,
    /// [`SOURCE`](crate::observer::SOURCE), or "sink" and a name.
    peer: String,
    first_delay: Duration,
    max_delay: Duration,
    /// Present since the first failure in a row.
    delays: Option<ExponentialBackoff>,
}

impl Retry {
    pub fn new(run: &RunContext, peer: impl Into<String>) -> Self {
        let (run, peer) = (run.clone(), peer.into());
        Self { run, peer, first_delay: FIRST_DELAY, max_delay: MAX_DELAY, delays: None }
    }

    pub fn with_delays(self, first_delay: Duration, max_delay: Duration) -> Self {
        Self { first_delay, max_delay, ..self }
    }

    /// Tries for as long as the errors are transient.
    pub fn run<T>(
        mut self,
        is_transient: impl Fn(&Error) -> bool,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        loop {
            match attempt() {
                Err(error) if is_transient(&error) => self.wait(message::describe(&error))?,
                outcome => return outcome.inspect(|_| self.succeeded()),
            }
        }
    }

    /// Reports a failure, and sleeps until the next try is due.
    pub fn wait(&mut self, cause: impl Display) -> Result<(), Stopped> {
        self.run.shutdown.check()?;
        let delays = self.delays.get_or_insert_with(|| backoff(self.first_delay, self.max_delay));
        let delay = delays.next().unwrap_or(self.max_delay);
        self.run.observer.waiting_for(&self.peer, true);
        let millis = Duration::from_millis(delay.as_millis() as u64);
        warn!("{}: {cause}; the pipeline waits for it, trying again in {millis:?}", self.peer);
        self.run.shutdown.sleep(delay)
    }

    /// Ends an outage, if there was one. The next begins with the first delay again.
    pub fn succeeded(&mut self) {
        if self.delays.take().is_some() {
            self.run.observer.waiting_for(&self.peer, false);
            info!("{} is back", self.peer);
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn it_ends_at_a_success_a_lasting_error_or_a_shutdown() {
        let run = RunContext::default();
        let outcome = |results: &[Result<u8, &'static str>]| {
            let mut results = results.iter();
            let retry = Retry::new(&run, "peer").with_delays(Duration::ZERO, Duration::ZERO);
            let attempt = || results.next().unwrap().map_err(|cause| anyhow!(cause));
            retry
                .run(|error| error.to_string() == "busy", attempt)
                .map_err(|error| error.to_string())
        };
        assert_eq!(outcome(&[Err("busy"), Err("busy"), Ok(7)]), Ok(7));
        assert_eq!(outcome(&[Err("busy"), Err("denied"), Ok(7)]), Err("denied".into()));
        run.shutdown.request();
        assert_eq!(outcome(&[Err("busy"), Ok(7)]), Err(Stopped.to_string()));
    }
}
