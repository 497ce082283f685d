//! The native half of the Kafka plugin: the methods of `segue.kafka.Native`, on segue's public API.
//!
//! Java holds numbers, never pointers, so no order of calls can reach freed memory. Every entry
//! point turns an error or a panic into a Java exception. segue's own threads never call Java: a
//! Java thread fetches the log lines, and JMX asks for the metrics.
//!
//! The statics here belong to one loaded copy of the library, and so to one class loader.

mod aiven;
mod arguments;
mod entry;
mod failure;
mod handles;
mod logs;
mod recorder;
mod settings;
mod transforms;
mod unreadable;
mod values;
