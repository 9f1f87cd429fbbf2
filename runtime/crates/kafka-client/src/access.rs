//! The keys that say where a cluster is and who asks, as librdkafka's properties.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cdc_core::Shutdown;
use cdc_core::config::{ConfigLocation, Secret, Section};
use jiff::SignedDuration;
use parking_lot::Mutex;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext};
use schemars::JsonSchema;
use serde::Deserialize;
use tracing::debug;

use crate::security;
use crate::security::PROTOCOL;

const TIMEOUT: Duration = Duration::from_secs(10);
const SHAPES_TOPIC: &str = "cdc-run.shapes";
const LONGEST_TOPIC: usize = 249;
const BROKEN_LINK: [&str; 2] = ["Local: Broker transport failure", "Local: Timed out"];

/// Another value could lose or reorder changes.
const RESERVED: [&str; 16] = [
    "acks",
    "allow.auto.create.topics",
    "auto.offset.reset",
    "bootstrap.servers",
    "client.rack",
    "delivery.timeout.ms",
    "enable.auto.commit",
    "enable.idempotence",
    "enable.partition.eof",
    "group.id",
    "isolation.level",
    "message.timeout.ms",
    "metadata.broker.list",
    "partitioner",
    "request.required.acks",
    "transactional.id",
];

#[derive(JsonSchema)]
pub struct Keys {
    /// `host:9092`, or several.
    brokers: Brokers,
    /// By default, as the brokers have it.
    tls: Option<bool>,
    ca_file: Option<PathBuf>,
    user: Option<String>,
    password: Option<Secret>,
    sasl: Option<Mechanism>,
    /// Lets the password go to brokers that have no TLS.
    allow_cleartext_password: Option<bool>,
    /// It has each topic's table shape; by default `cdc-run.shapes`.
    shapes_topic: Option<String>,
    #[schemars(with = "Option<String>")]
    timeout: Option<SignedDuration>,
    /// librdkafka's own.
    #[schemars(with = "Option<BTreeMap<String, serde_json::Value>>")]
    properties: Option<toml::Table>,
    #[schemars(skip)]
    place: ConfigLocation,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "`brokers` must be text in quotes, or a list of such")]
enum Brokers {
    One(String),
    Several(Vec<String>),
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
enum Mechanism {
    #[serde(rename = "plain", alias = "PLAIN")]
    Plain,
    #[serde(rename = "scram-sha-256", alias = "SCRAM-SHA-256")]
    Scram256,
    #[serde(rename = "scram-sha-512", alias = "SCRAM-SHA-512")]
    Scram512,
}

/// It has no `Debug`, as the properties hold secrets.
#[derive(Clone)]
pub struct Access {
    pub brokers: String,
    pub shapes_topic: String,
    /// How long the cluster may be silent.
    pub timeout: Duration,
    properties: BTreeMap<String, String>,
    has_login: bool,
    allows_cleartext_password: bool,
    /// Where the pipeline does not say, it is asked of the brokers once.
    has_tls: Arc<OnceLock<bool>>,
}

/// Keeps what librdkafka last said was wrong, which its calls' own errors lack.
#[derive(Clone, Default)]
pub struct ErrorRecorder(Arc<Mutex<Option<Complaint>>>);

#[derive(Clone)]
pub struct Complaint {
    pub text: String,
    /// Of the login or the certificate, which no waiting cures.
    pub is_refusal: bool,
}

impl Keys {
    pub fn take_from(section: &mut Section) -> Result<Self> {
        let place = section.location().clone();
        Ok(Self {
            brokers: section
                .take("brokers")?
                .with_context(|| format!("{place}: missing key `brokers`"))?,
            tls: section.take("tls")?,
            ca_file: section.take("ca_file")?,
            user: section.take("user")?,
            password: section.take("password")?,
            sasl: section.take("sasl")?,
            allow_cleartext_password: section.take("allow_cleartext_password")?,
            shapes_topic: section.take("shapes_topic")?,
            timeout: section.take("timeout")?,
            properties: section.take("properties")?,
            place,
        })
    }

    pub fn resolve(self) -> Result<Access> {
        let mut properties = self.security()?;
        flatten("", self.properties.unwrap_or_default(), &self.place, &mut properties)?;
        let shapes_topic = self.shapes_topic.unwrap_or_else(|| SHAPES_TOPIC.into());
        Access::check_topic(&shapes_topic).context("`shapes_topic`")?;
        let timeout = self.timeout.map_or(Ok(TIMEOUT), Duration::try_from).unwrap_or_default();
        ensure!((1..=3600).contains(&timeout.as_secs()), "`timeout` must be from 1s to 1h");
        security::trust_system_authorities(&mut properties);
        let access = Access {
            brokers: self.brokers.joined()?,
            shapes_topic,
            timeout,
            properties,
            has_login: self.user.is_some(),
            allows_cleartext_password: self.allow_cleartext_password == Some(true),
            has_tls: Arc::default(),
        };
        if access.property(PROTOCOL).is_some() {
            access.protocol(&Shutdown::default())?;
        }
        access.config(&[]).create_native_config().map_err(explain).context("`properties`")?;
        Ok(access)
    }

    fn security(&self) -> Result<BTreeMap<String, String>> {
        ensure!(
            self.user.is_some() == self.password.is_some(),
            "give both `user` and `password`, or neither"
        );
        ensure!(self.sasl.is_none() || self.user.is_some(), "`sasl` needs a `user`");
        ensure!(self.ca_file.is_none() || self.tls != Some(false), "`ca_file` needs TLS");
        let has_tls = self.tls.or(self.ca_file.is_some().then_some(true));
        let protocol = has_tls.map(|has_tls| security::protocol(self.user.is_some(), has_tls));
        let mut all = Vec::from_iter(protocol.map(|protocol| (PROTOCOL, protocol.to_owned())));
        if let Some(path) = &self.ca_file {
            all.push((
                "ssl.ca.pem",
                String::from_utf8_lossy(&self.place.read_authorities(path)?).into(),
            ));
        }
        if let Some((user, password)) = self.user.as_ref().zip(self.password.as_ref()) {
            let mechanism = match self.sasl.unwrap_or(Mechanism::Plain) {
                Mechanism::Plain => "PLAIN",
                Mechanism::Scram256 => "SCRAM-SHA-256",
                Mechanism::Scram512 => "SCRAM-SHA-512",
            };
            all.push(("sasl.mechanism", mechanism.into()));
            all.extend([
                ("sasl.username", user.clone()),
                ("sasl.password", password.reveal().into()),
            ]);
        }
        Ok(all.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }
}

impl Brokers {
    fn joined(self) -> Result<String> {
        let all = match self {
            Self::One(text) => text,
            Self::Several(texts) => texts.join(","),
        };
        let hosts: Vec<&str> =
            all.split([',', ' ']).map(str::trim).filter(|own| !own.is_empty()).collect();
        // They show in messages.
        ensure!(
            !hosts.is_empty() && !all.contains(['@', '/']),
            "`brokers` is host:port, or several; `tls`, `user` and `password` are keys of their own"
        );
        Ok(hosts.join(","))
    }
}

/// TOML reads `linger.ms = 5`, with no quotes, as a table in a table.
fn flatten(
    prefix: &str,
    table: toml::Table,
    place: &ConfigLocation,
    all: &mut BTreeMap<String, String>,
) -> Result<()> {
    for (name, value) in table {
        let name = format!("{prefix}{name}");
        let text = match value {
            toml::Value::Table(inner) => {
                flatten(&format!("{name}."), inner, place, all)?;
                continue;
            }
            toml::Value::String(path) if name.ends_with(".location") && path != "probe" => {
                place.resolve(path).display().to_string()
            }
            toml::Value::String(text) => text,
            toml::Value::Array(_) => {
                bail!("the property `{name}` must be text, a number or a boolean")
            }
            other => other.to_string(),
        };
        ensure!(
            !RESERVED.contains(&name.strip_prefix("topic.").unwrap_or(&name)),
            "cdc-run sets the property `{name}` itself"
        );
        // Two names of one property would be set in any order.
        all.insert(if name == "sasl.mechanisms" { "sasl.mechanism".into() } else { name }, text);
    }
    Ok(())
}

impl Access {
    pub fn check_topic(name: &str) -> Result<()> {
        ensure!(
            name.chars().all(Self::fits_topic)
                && !name.trim_matches('.').is_empty()
                && name.len() <= LONGEST_TOPIC,
            "no topic can be called {name:?}; a name has at most {LONGEST_TOPIC} letters, digits, dots, hyphens and underscores"
        );
        Ok(())
    }

    pub fn fits_topic(character: char) -> bool {
        character.is_ascii_alphanumeric() || matches!(character, '.' | '_' | '-')
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.properties.get(name).map(String::as_str)
    }

    pub(crate) fn client<C: ClientContext, T: FromClientConfigAndContext<C>>(
        &self,
        settings: &[(&str, &str)],
        context: C,
        shutdown: &Shutdown,
    ) -> Result<T> {
        let mut config = self.config(settings);
        config.set(PROTOCOL, self.protocol(shutdown)?).create_with_context(context).map_err(explain)
    }

    /// It refuses one that would give the password away.
    fn protocol(&self, shutdown: &Shutdown) -> Result<&str> {
        let protocol = match (self.property(PROTOCOL), self.has_tls.get()) {
            (Some(protocol), _) => protocol,
            (None, Some(has_tls)) => security::protocol(self.has_login, *has_tls),
            (None, None) => {
                let has_tls = security::detect_tls(&self.brokers, self.timeout, shutdown)?;
                security::protocol(self.has_login, *self.has_tls.get_or_init(|| has_tls))
            }
        };
        let is_allowed = self.allows_cleartext_password;
        security::check_password((&self.brokers, protocol), &self.properties, is_allowed)?;
        Ok(protocol)
    }

    fn config(&self, settings: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("client.id", "cdc-run");
        config.set_log_level(RDKafkaLogLevel::Debug);
        settings.iter().for_each(|(name, value)| _ = config.set(*name, *value));
        self.properties.iter().for_each(|(name, value)| _ = config.set(name, value));
        config
    }
}

/// The crate's own message would show the value.
fn explain(error: KafkaError) -> anyhow::Error {
    match error {
        KafkaError::ClientConfig(_, cause, name, _) => anyhow!("the property `{name}`: {cause}"),
        KafkaError::ClientCreation(cause) => anyhow!("cannot make a Kafka client: {cause}"),
        other => other.into(),
    }
}

impl ErrorRecorder {
    pub fn take_complaint(&self) -> Option<Complaint> {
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
        // A link that breaks during the login has that code too.
        let is_broken = BROKEN_LINK.iter().any(|own| reason.contains(own));
        let is_refusal = (code == Some(RDKafkaErrorCode::Authentication) && !is_broken)
            || reason.contains("certificate verify failed");
        // That one only sums up the others.
        if code != Some(RDKafkaErrorCode::AllBrokersDown) {
            let complaint = Complaint { text: reason.into(), is_refusal };
            *self.0.lock() = Some(complaint);
        }
    }
}

impl ConsumerContext for ErrorRecorder {}
