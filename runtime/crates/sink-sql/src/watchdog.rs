//! Distinguishes a busy server, as in a long ALTER TABLE, from a connection that has died silently.

use std::time::Duration;

use crate::dialect::{Dialect, SessionState};

/// Returns only once the server is unreachable, or the session has been idle for a whole `period`.
/// `on_slow` gets the state of a statement that has run for that long.
pub async fn wait_until_lost<D: Dialect>(
    server: &D::Server,
    session_id: u64,
    period: Duration,
    mut on_slow: impl FnMut(&str),
) {
    loop {
        tokio::time::sleep(period).await;
        match D::probe(server, session_id, period).await {
            SessionState::Active => {}
            SessionState::Slow(state) => on_slow(&state),
            SessionState::Lost => return,
        }
    }
}
