//! Tests the stock plugins, the sandbox, and the tools for plugin authors.

mod authoring;
mod ddl;
mod generated_keys;
mod masks;
mod sandbox;
mod shards;
mod stock;
