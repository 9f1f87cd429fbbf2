//! Tests the source that reads a file or a pipe.

mod debezium;
