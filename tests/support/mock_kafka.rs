//! Wraps librdkafka's mock cluster, with the controls that the `rdkafka` crate leaves out.
#![expect(unsafe_code, reason = "they are only in the C library")]

use std::ffi::CString;

use rdkafka::ClientConfig;
use rdkafka::bindings::{self, rd_kafka_mock_cluster_t};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, DefaultProducerContext, Producer};

/// A cluster of one broker. It keeps 5 MB of each partition, and has no compaction or admin API.
pub struct MockKafka(BaseProducer);

impl MockKafka {
    pub fn start() -> Self {
        let mock = Self(ClientConfig::new().set("test.mock.num.brokers", "1").create().unwrap());
        // SAFETY: the cluster lives as long as its client.
        unsafe {
            bindings::rd_kafka_mock_group_initial_rebalance_delay_ms(mock.pointer(), 0);
            bindings::rd_kafka_mock_set_group_consumer_session_timeout_ms(mock.pointer(), 2000);
            bindings::rd_kafka_mock_set_group_consumer_heartbeat_interval_ms(mock.pointer(), 200);
            bindings::rd_kafka_mock_set_controller_id(mock.pointer(), 1);
        }
        mock
    }

    pub fn cluster(&self) -> MockCluster<'_, DefaultProducerContext> {
        self.0.client().mock_cluster().unwrap()
    }

    /// Deletes the messages before `offset`, as retention does.
    pub fn delete_before(&self, topic: &str, partition: i32, offset: i64) {
        let topic = CString::new(topic).unwrap();
        // SAFETY: the cluster lives as long as its client, and the name until the call returns.
        let outcome = unsafe {
            bindings::rd_kafka_mock_partition_delete_records(
                self.pointer(),
                topic.as_ptr(),
                partition,
                offset,
            )
        };
        assert_eq!(outcome as i32, 0);
    }

    /// Deletes a topic, and the groups' offsets for it.
    pub fn delete_topic(&self, topic: &str) {
        let topic = CString::new(topic).unwrap();
        // SAFETY: the cluster lives as long as its client, and the name until the call returns.
        let outcome =
            unsafe { bindings::rd_kafka_mock_topic_delete(self.pointer(), topic.as_ptr()) };
        assert_eq!(outcome as i32, 0);
    }

    fn pointer(&self) -> *mut rd_kafka_mock_cluster_t {
        // SAFETY: the client is alive.
        unsafe { bindings::rd_kafka_handle_mock_cluster(self.0.client().native_ptr()) }
    }
}
