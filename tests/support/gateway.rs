//! Proxies the mock Kafka cluster to add what it lacks: TLS, SASL PLAIN, topic settings, and
//! faults.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock};

use rdkafka::types::RDKafkaApiKey;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::proxy::listen;
use super::{Kafka, MockKafka};

const FETCH: i16 = 1;
const LIST_OFFSETS: i16 = 2;
const METADATA: i16 = 3;
const OFFSET_FETCH: i16 = 9;
const FIND_COORDINATOR: i16 = 10;
const SASL_HANDSHAKE: i16 = 17;
const API_VERSIONS: i16 = 18;
const CREATE_TOPICS: i16 = 19;
const DESCRIBE_CONFIGS: i16 = 32;
const SASL_AUTHENTICATE: i16 = 36;
/// The requests that the gateway answers itself, each with its oldest and newest version.
const ADDED_APIS: [[i16; 3]; 4] = [
    [SASL_HANDSHAKE, 0, 1],
    [CREATE_TOPICS, 4, 4],
    [DESCRIBE_CONFIGS, 0, 0],
    [SASL_AUTHENTICATE, 0, 0],
];
const TOPIC_DENIED: i16 = 29;
const LOGIN_FAILED: i16 = 58;

type TopicSettings = BTreeMap<String, String>;

pub struct KafkaGateway {
    mock: Arc<MockKafka>,
    /// With TLS, a client must also log in, as `cdc` with the password `s3cret`.
    tls: Option<Arc<ServerConfig>>,
    /// Settings by topic. Describing a topic with empty settings is denied.
    pub settings: Mutex<BTreeMap<String, TopicSettings>>,
    /// Makes the gateway hang up on every request. The mock cannot do that once a child process has
    /// inherited its socket.
    pub is_down: AtomicBool,
    /// How many more logins the gateway hangs up on.
    pub broken_logins: AtomicU32,
    /// How many passwords the gateway has received.
    pub logins: AtomicU32,
    /// A text to find in the metadata of committed offsets, and its replacement of the same length.
    pub metadata_edit: OnceLock<[&'static str; 2]>,
    /// A topic whose new leader lags, and whether that has answered a fetch.
    lagging: Mutex<Option<(String, bool)>>,
    port: OnceLock<u16>,
}

struct FieldReader<'f>(&'f [u8]);

impl KafkaGateway {
    /// Starts a gateway, and routes the cluster's pipelines through it from now on.
    pub fn in_front_of(kafka: &mut Kafka, tls: Option<Arc<ServerConfig>>) -> Arc<Self> {
        let (mock, (settings, is_down, broken_logins, lagging, port)) =
            (kafka.mock().clone(), Default::default());
        let (logins, metadata_edit) = Default::default();
        let gateway = Arc::new(Self {
            mock,
            tls,
            settings,
            is_down,
            broken_logins,
            logins,
            metadata_edit,
            lagging,
            port,
        });
        let (shared, broker) = (gateway.clone(), kafka.brokers.clone());
        let url = listen(&format!("kafka://{broker}"), move |client| {
            let broker = TcpStream::connect(&broker)?;
            match &shared.tls {
                Some(tls) => shared.relay(
                    StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), client),
                    broker,
                ),
                None => shared.relay(client, broker),
            }
        });
        gateway.port.set(url.rsplit(':').next().unwrap().parse().unwrap()).unwrap();
        kafka.address = url.replace("kafka://", "");
        gateway
    }

    pub fn set(&self, topic: &str, name: &str, value: &str) {
        self.settings
            .lock()
            .unwrap()
            .entry(topic.into())
            .or_default()
            .insert(name.into(), value.into());
    }

    /// Simulates a lagging leader after an election: fetches report the end of the topic until a
    /// client has then asked for the offsets.
    pub fn lag(&self, topic: &str) {
        self.mock.cluster().apiversion(RDKafkaApiKey::Fetch, Some(4), Some(4)).unwrap();
        *self.lagging.lock().unwrap() = Some((topic.into(), false));
    }

    fn lags_for(&self, request: &[u8]) -> bool {
        let mut lagging = self.lagging.lock().unwrap();
        let is_named =
            |topic: &str| request.windows(topic.len()).any(|window| window == topic.as_bytes());
        let asked = lagging.as_mut().filter(|(topic, _)| is_named(topic));
        asked.map(|(_, has_answered)| *has_answered = true).is_some()
    }

    fn relay(&self, mut client: impl Read + Write, mut broker: TcpStream) -> io::Result<()> {
        let mut is_logged_in = self.tls.is_none();
        loop {
            let request = receive(&mut client)?;
            let mut fields = FieldReader(&request);
            let (kind, version, mut answer) =
                (fields.short(), fields.short(), fields.take(4).to_vec());
            fields.text();
            self.lagging.lock().unwrap().take_if(|lagging| lagging.1 && kind == LIST_OFFSETS);
            let breaks =
                || self.broken_logins.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
            match kind {
                _ if self.is_down.load(SeqCst) => return Ok(()),
                SASL_HANDSHAKE if breaks().is_ok() => return Ok(()),
                SASL_HANDSHAKE => answer.extend([short(0), int(1), text("PLAIN")].concat()),
                SASL_AUTHENTICATE => {
                    self.logins.fetch_add(1, SeqCst);
                    is_logged_in = fields.0.ends_with(b"\0cdc\0s3cret");
                    answer.extend(
                        [
                            short(if is_logged_in { 0 } else { LOGIN_FAILED }),
                            text("as it is"),
                            int(0),
                        ]
                        .concat(),
                    );
                }
                _ if !is_logged_in && kind != API_VERSIONS => return Ok(()),
                FETCH if self.lags_for(&request) => answer.extend(fetch_nothing(fields)),
                CREATE_TOPICS => answer.extend(self.create(fields)),
                DESCRIBE_CONFIGS => answer.extend(self.describe(fields)),
                _ => {
                    send(&mut broker, &request)?;
                    answer = receive(&mut broker)?;
                }
            }
            match kind {
                API_VERSIONS if version < 3 => {
                    let count = FieldReader(&answer[6..]).int() + ADDED_APIS.len() as i32;
                    answer.splice(
                        6..10,
                        int(count)
                            .into_iter()
                            .chain(ADDED_APIS.concat().into_iter().flat_map(short)),
                    );
                }
                METADATA | FIND_COORDINATOR => {
                    let address = |port: u16| [b"127.0.0.1".to_vec(), int(port.into())].concat();
                    let (old, new) =
                        (address(broker.peer_addr()?.port()), address(*self.port.wait()));
                    replace(&mut answer, &old, &new);
                }
                OFFSET_FETCH => {
                    if let Some([old, new]) = self.metadata_edit.get() {
                        replace(&mut answer, old.as_bytes(), new.as_bytes());
                    }
                }
                _ => {}
            }
            send(&mut client, &answer)?;
        }
    }

    fn create(&self, mut fields: FieldReader) -> Vec<u8> {
        let (_count, topic, partitions) = (fields.int(), fields.text(), fields.int());
        let (_replicas, _assignments) = (fields.short(), fields.int());
        (0..fields.int()).for_each(|_| self.set(&topic, &fields.text(), &fields.text()));
        self.mock.cluster().create_topic(&topic, partitions, 1).unwrap();
        [int(0), int(1), text(&topic), short(0), text("")].concat()
    }

    fn describe(&self, mut fields: FieldReader) -> Vec<u8> {
        let (count, all) = (fields.int(), self.settings.lock().unwrap());
        let mut answer = [int(0), int(count)].concat();
        for _ in 0..count {
            let (kind, topic, _names) = (fields.take(1).to_vec(), fields.text(), fields.int());
            let settings = all
                .get(&topic)
                .cloned()
                .unwrap_or([("cleanup.policy".into(), "delete".into())].into());
            let error = if settings.is_empty() { TOPIC_DENIED } else { 0 };
            answer.extend(
                [short(error), text(""), kind, text(&topic), int(settings.len() as i32)].concat(),
            );
            answer.extend(
                settings
                    .iter()
                    .flat_map(|(name, value)| [text(name), text(value), vec![0; 3]].concat()),
            );
        }
        answer
    }
}

fn replace(answer: &mut [u8], old: &[u8], new: &[u8]) {
    while let Some(at) = answer.windows(old.len()).position(|bytes| bytes == old) {
        answer[at..at + old.len()].copy_from_slice(new);
    }
}

/// Builds a response in which each partition of the one topic ends at the requested offset.
fn fetch_nothing(mut fields: FieldReader) -> Vec<u8> {
    fields.take(17);
    let (_topics, topic, count) = (fields.int(), fields.text(), fields.int());
    let mut answer = [int(0), int(1), text(&topic), int(count)].concat();
    for _ in 0..count {
        let (number, offset, _bytes) = (fields.int(), fields.take(8).to_vec(), fields.int());
        answer.extend([int(number), short(0), offset.clone(), offset, int(0), int(0)].concat());
    }
    answer
}

impl FieldReader<'_> {
    fn take(&mut self, count: usize) -> &[u8] {
        self.0.split_off(..count).unwrap()
    }

    fn short(&mut self) -> i16 {
        i16::from_be_bytes(self.take(2).try_into().unwrap())
    }

    fn int(&mut self) -> i32 {
        i32::from_be_bytes(self.take(4).try_into().unwrap())
    }

    fn text(&mut self) -> String {
        let length = self.short().max(0);
        String::from_utf8(self.take(length as usize).into()).unwrap()
    }
}

fn short(number: i16) -> Vec<u8> {
    number.to_be_bytes().into()
}

fn int(number: i32) -> Vec<u8> {
    number.to_be_bytes().into()
}

fn text(text: &str) -> Vec<u8> {
    [short(text.len() as i16), text.into()].concat()
}

fn receive(peer: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    peer.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length).min(1 << 20) as usize];
    peer.read_exact(&mut frame).map(|()| frame)
}

fn send(peer: &mut impl Write, frame: &[u8]) -> io::Result<()> {
    peer.write_all(&[&int(frame.len() as i32), frame].concat()).and_then(|()| peer.flush())
}
