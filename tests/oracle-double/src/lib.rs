//! A double of Oracle, modelled on its manuals and on public reports of real servers.
//!
//! Built as a shared library it stands in for `libclntsh.so`, which the unmodified binary loads
//! through the `oracle` crate. That talks over loopback to a [`Server`] in the test's process, where
//! SQLite evaluates each query over the views of a [`Database`].
#![allow(clippy::unwrap_used, clippy::panic, reason = "a double's panic is its test's failure")]

mod client;
mod library;
mod number;
mod server;
mod tokens;
mod wire;

pub use self::library::library;
pub use self::server::{Archive, Call, Database, Fault, Flavor, PASSWORD, Server, USER};
