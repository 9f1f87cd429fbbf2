//! Tests the Elasticsearch sink on a real OpenSearch.

mod mappings;
mod writes;
