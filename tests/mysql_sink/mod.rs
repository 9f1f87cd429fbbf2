//! Tests the MySQL sink on a real server.

mod evolution;
mod faults;
mod writes;
