//! The `[http]` section, and its routes. None changes anything.

use std::net::TcpListener;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::http::StatusCode;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::IntoResponse;
use axum::routing::get;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::runtime::Runtime;
use tracing::info;

use super::{metrics, status, tell};
use crate::config::Section;

const PAGE: &str = include_str!("page.html");
const POLICY: &str = "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; \
    style-src 'unsafe-inline'";

/// Serves metrics, health checks and a status page, with no login.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Http {
    /// An address and a port, such as `127.0.0.1:9400`.
    listen: String,
    #[serde(skip)]
    place: String,
}

impl Http {
    pub fn read(mut section: Section) -> Result<Self> {
        section.expand_variables(|_| true)?;
        let place = section.place().of("listen");
        let listen = section.read::<Self>()?.listen.trim().to_owned();
        let is_whole = listen
            .rsplit_once(':')
            .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
        ensure!(is_whole, "{place}: `listen` is an address and a port, such as \"127.0.0.1:9400\"");
        Ok(Self { listen, place })
    }

    pub fn serve(&self, runtime: &Runtime) -> Result<()> {
        let Self { listen, place } = self;
        let listener = TcpListener::bind(listen)
            .with_context(|| format!("{place}: cannot listen on {listen}"))?;
        info!("the status page is at http://{}/", listener.local_addr()?);
        listener.set_nonblocking(true)?;
        let _context = runtime.enter();
        runtime.spawn(
            axum::serve(tokio::net::TcpListener::from_std(listener)?, routes()).into_future(),
        );
        Ok(())
    }
}

fn routes() -> Router {
    Router::new()
        .route("/", get(async || answer("text/html; charset=utf-8", PAGE.into())))
        .route("/page.json", get(async || answer("application/json", for_the_page())))
        .route(
            "/metrics",
            get(async || {
                answer("text/plain; version=0.0.4; charset=utf-8", metrics::render(&status()))
            }),
        )
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async || readiness()))
}

fn answer(kind: &'static str, body: String) -> impl IntoResponse {
    let guards = [(CONTENT_SECURITY_POLICY, POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    ([(CONTENT_TYPE, kind), (CACHE_CONTROL, "no-store")], guards, body)
}

fn for_the_page() -> String {
    let samples = tell(|tracker| tracker.samples.clone()).unwrap_or_default();
    serde_json::json!({"status": status(), "samples": samples}).to_string()
}

fn readiness() -> (StatusCode, String) {
    match status().hindrance() {
        Some(hindrance) => (StatusCode::SERVICE_UNAVAILABLE, hindrance + "\n"),
        None => (StatusCode::OK, "ok\n".into()),
    }
}
