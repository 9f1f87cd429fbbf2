//! Defines the messages between the double's client library and its server.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Request {
    Login { user: String, password: String },
    Execute { sql: String, binds: Vec<(String, Cell)> },
    Fetch { rows: usize },
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Done,
    Columns(Vec<Kind>),
    /// Fewer rows than were requested mean the end of the result.
    Rows(Vec<Vec<Cell>>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    pub code: i32,
    pub text: String,
}

pub type Reply = Result<Answer, Error>;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Text,
    NationalText,
    Number,
    Raw,
    Clob,
    Blob,
}

#[derive(Serialize, Deserialize)]
pub enum Cell {
    Null,
    /// A number is sent as decimal digits.
    Value(Kind, #[serde(with = "serde_bytes")] Vec<u8>),
}

pub fn error(code: i32, text: impl Into<String>) -> Error {
    Error { code, text: text.into() }
}

pub fn send(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 8]).unwrap();
    let length = frame.len() as u64 - 8;
    frame[..8].copy_from_slice(&length.to_le_bytes());
    stream.write_all(&frame)
}

pub fn receive<T: DeserializeOwned>(mut stream: &TcpStream) -> io::Result<T> {
    let mut length = [0; 8];
    stream.read_exact(&mut length)?;
    let mut frame = vec![0; u64::from_le_bytes(length) as usize];
    stream.read_exact(&mut frame)?;
    Ok(postcard::from_bytes(&frame).unwrap())
}
