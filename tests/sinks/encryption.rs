//! Tests TLS by default, the system's certificate authorities, and passwords on unencrypted
//! connections.

use std::fs;
use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use serde_json::json;

use crate::support::events::{capture, insert};
use crate::support::proxy::{self, PacketAction};
use crate::support::{Job, Kafka, KafkaGateway, Mysql, MysqlSource, PRINT, Release, USER, tls};

const LOGIN: &str = "user = 'cdc'\npassword = 's3cret'\n";
/// A record of TLS 1.1 with the alert that the versions do not match.
const OLD_TLS: &[u8] = b"\x15\x03\x02\0\x02\x02\x46";

/// A pipeline from `shop` to `copy` on the same server, as a user who may log in only through TLS.
fn copy_within(source: &MysqlSource, parameters: &str, keys: &str) -> Job {
    source.run(
        "ALTER USER cdc@'127.0.0.1' REQUIRE SSL; DROP DATABASE IF EXISTS copy; CREATE DATABASE copy; \
         GRANT ALL ON copy.* TO cdc@'127.0.0.1'; CREATE TABLE IF NOT EXISTS t (id INT PRIMARY KEY); REPLACE t VALUES (1)",
    );
    let url = source.server.url(USER);
    Job::from_file(format!(
        "[source]\ntype = 'mysql'\nurl = '{url}{parameters}'\ntables = ['shop.*']\n{keys}\n\
         [[sink]]\ntype = 'mysql'\nurl = '{url}/copy{parameters}'\n{keys}\n"
    ))
}

fn one_row(sink: &str) -> Job {
    capture(sink, &[insert(json!({"id": 1}))])
}

#[test]
fn mysql_is_reached_through_tls_with_the_certificate_that_it_made_for_itself() {
    let source = MysqlSource::new(Release::Mysql84);
    copy_within(&source, "", "").once().succeeds();
    assert_eq!(source.rows("SELECT * FROM copy.t"), ["1"]);
    copy_within(&source, "?require_ssl=false", "").once().stops(&["Access denied"]);
    copy_within(&source, "?require_ssl=true", "").once().stops(&["not trusted", "`ca_file`"]);

    let pinned = copy_within(&source, "?verify_identity=false", "ca_file = 'ca.pem'");
    pinned.write("ca.pem", &tls::certificates()[0]);
    pinned.once().stops(&["not trusted", "UnknownIssuer"]);
    pinned.write("ca.pem", fs::read(source.server.path("data/ca.pem")).unwrap());
    pinned.once().succeeds();
}

#[test]
fn a_certificate_for_another_host_is_taken_only_where_that_is_allowed() {
    let source = MysqlSource::new(Release::Mysql84);
    let authority = fs::read(source.server.path("data/ca.pem")).unwrap();
    let run = |parameters| {
        let job = copy_within(&source, parameters, "ca_file = 'ca.pem'");
        job.write("ca.pem", &authority);
        job.once()
    };
    run("?require_ssl=true&verify_identity=false").succeeds();
    run("").stops(&["verify_identity=false"]);
}

#[test]
fn mysql_trusts_the_systems_authorities() {
    let (folder, [authority, certificate, key]) =
        (tempfile::tempdir().unwrap(), tls::certificates());
    let [authority, certificate, key] = [("ca", authority), ("cert", certificate), ("key", key)]
        .map(|(name, pem)| {
            fs::write(folder.path().join(name), pem).unwrap();
            folder.path().join(name).display().to_string()
        });
    let options = [format!("--ssl-cert={certificate}"), format!("--ssl-key={key}")];
    let source = MysqlSource::with(Release::Mysql84, &options.each_ref().map(String::as_str));
    let job = copy_within(&source, "?require_ssl=true", "");
    job.once().stops(&["UnknownIssuer"]);
    job.set("SSL_CERT_FILE", &authority).once().succeeds();
}

#[test]
fn a_server_with_no_tls_is_refused_only_where_tls_is_required() {
    let mysql = Mysql::new();
    let url = proxy::mysql(&mysql.url, |_| PacketAction::Pass);
    let required = one_row(&mysql.sink("").replace(&mysql.url, &format!("{url}?require_ssl=true")));
    required.once().stops(&["it offers no TLS"]);
    one_row(&mysql.sink("").replace(&mysql.url, &url)).once().succeeds();
    assert_eq!(mysql.number("SELECT COUNT(*) FROM t"), Some(1));
}

#[test]
fn a_server_whose_tls_is_too_old_is_reached_without_it_and_with_a_warning() {
    [OLD_TLS, b""].into_iter().for_each(goes_without_tls_after);
}

/// The server gives `answer` to a request for TLS, and hangs up.
fn goes_without_tls_after(answer: &'static [u8]) {
    let mysql = Mysql::new();
    let address = url::Url::parse(&mysql.url).unwrap().socket_addrs(|| None).unwrap()[0];
    let url = proxy::listen(&mysql.url, move |mut client| {
        let mut server = TcpStream::connect(address)?;
        client.write_all(&proxy::mysql_packet(&mut server)?)?;
        let first = proxy::mysql_packet(&mut client)?;
        // A request for TLS ends before the user's name.
        if first.len() == 36 {
            client.write_all(answer).and_then(|()| client.shutdown(Shutdown::Write))?;
            return io::copy(&mut client, &mut io::sink()).map(drop);
        }
        server.write_all(&first)?;
        let (mut answers, mut back) = (server.try_clone()?, client.try_clone()?);
        thread::spawn(move || io::copy(&mut answers, &mut back));
        io::copy(&mut client, &mut server).and_then(|_| server.shutdown(Shutdown::Both))
    });
    let required = one_row(&mysql.sink("").replace(&mysql.url, &format!("{url}?require_ssl=true")));
    required.once().stops(&["TLS 1.2 or later"]);
    let log = one_row(&mysql.sink("").replace(&mysql.url, &url)).once().succeeds().stderr;
    assert_eq!(log.matches("is not encrypted").count(), 1, "{log}");
    assert_eq!(mysql.number("SELECT COUNT(*) FROM t"), Some(1));
}

#[test]
fn kafka_is_reached_through_tls_where_its_listener_has_that() {
    let (mut kafka, (tls, authority)) = (Kafka::mocked(), tls::server());
    let _gateway = KafkaGateway::in_front_of(&mut kafka, Some(tls));
    let printed =
        [one_row(&kafka.sink(LOGIN)), kafka.worker(&format!("{LOGIN}{PRINT}"))].map(|job| {
            job.once().stops(&["certificate verify failed", "`ca_file`"]);
            job.write("ca.pem", &authority);
            job.set("SSL_CERT_FILE", "ca.pem").once().succeeds().stdout
        });
    assert_eq!(printed[1], "+I t  id=1\n");
}

/// A test cannot add to the system's authorities, so it checks what librdkafka says that it has
/// loaded.
#[test]
fn kafka_looks_for_authorities_where_the_system_keeps_them() {
    let mut kafka = Kafka::mocked();
    let _gateway = KafkaGateway::in_front_of(&mut kafka, Some(tls::server().0));
    let job = one_row(&kafka.sink("tls = true\nproperties = { debug = 'security' }"));
    let log =
        job.spawn(&["--once", "--verbose"]).wait().stops(&["certificate verify failed"]).stderr;
    let loads = |line: &str| {
        line.contains("Setting default CA certificate location") && line.contains("/etc/")
    };
    assert!(log.lines().any(loads), "{log}");
}

#[test]
fn a_password_goes_to_kafka_in_clear_only_where_that_is_allowed() {
    let mut kafka = Kafka::mocked();
    let gateway = KafkaGateway::in_front_of(&mut kafka, None);
    let remedy = ["unencrypted", "allow_cleartext_password = true"];
    let by_properties = "properties = { security.protocol = 'SASL_PLAINTEXT', sasl.mechanisms = 'PLAIN', \
        sasl.username = 'cdc', sasl.password = 's3cret' }";
    one_row(&kafka.sink(LOGIN)).once().stops(&remedy);
    kafka.worker(&format!("{LOGIN}{PRINT}")).once().stops(&remedy);
    for keys in [
        format!("{LOGIN}tls = false"),
        format!("{LOGIN}tls = true\nproperties = {{ security.protocol = 'sasl_plaintext' }}"),
        by_properties.into(),
    ] {
        one_row(&kafka.sink(&keys)).once().refuses(&remedy);
    }
    assert_eq!(gateway.logins.load(SeqCst), 0);
    one_row(&kafka.sink(&format!("{LOGIN}allow_cleartext_password = true"))).once().succeeds();
    assert!(gateway.logins.load(SeqCst) > 0);
}
