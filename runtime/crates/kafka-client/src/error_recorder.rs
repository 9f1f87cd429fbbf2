//! Records the errors that librdkafka reports in the background, and logs its messages.

use std::sync::Arc;

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use tracing::debug;

const BROKEN_CONNECTION: [&str; 2] = ["Local: Broker transport failure", "Local: Timed out"];

/// Keeps the last error that librdkafka reported, which has the details that its calls' errors
/// lack.
#[derive(Clone, Default)]
pub struct ErrorRecorder(Arc<Mutex<Option<ClientError>>>);

#[derive(Clone)]
pub struct ClientError {
    pub text: String,
    /// The login or the certificate was rejected, so a retry will not help.
    pub is_auth_failure: bool,
}

impl ErrorRecorder {
    pub fn take_last_error(&self) -> Option<ClientError> {
        self.0.lock().take()
    }
}

impl ClientContext for ErrorRecorder {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        debug!("librdkafka: {facility}: {text}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        debug!("librdkafka: {reason}");
        let code = error.rdkafka_error_code();
        // A connection that breaks during the login also has the code `Authentication`.
        let is_broken = BROKEN_CONNECTION.iter().any(|marker| reason.contains(marker));
        let is_auth_failure = (code == Some(RDKafkaErrorCode::Authentication) && !is_broken)
            || reason.contains("certificate verify failed");
        // `AllBrokersDown` only summarizes the other errors.
        if code != Some(RDKafkaErrorCode::AllBrokersDown) {
            let last_error = ClientError { text: reason.into(), is_auth_failure };
            *self.0.lock() = Some(last_error);
        }
    }
}

impl ConsumerContext for ErrorRecorder {}
