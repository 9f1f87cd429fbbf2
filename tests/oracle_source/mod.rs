//! Tests the Oracle source, on recorded captures and on a live database or its test double.

mod cases;
mod check;
mod ddl;
mod double;
mod faults;
mod histories;
mod large_transactions;
mod new_tables;
mod rate_limit;
mod record;
mod redo;
mod rereads;
mod scenarios;
mod start_scn;
mod targets;
