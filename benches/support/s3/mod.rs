//! An S3 server on loopback with S3's timing and, on request, its faults.
//!
//! It speaks as much path-style HTTP/1.1 as `object_store`'s client needs and checks no signature.
//! An object is the file `ROOT/<bucket>/<key>`, so a bucket can be filled by writing or linking
//! files.
//!
//! A request with a bearer token gets Google Cloud Storage's XML API, which differs in three ways:
//! conditions are on generations, a missing object cannot be deleted, and there is no bulk delete.
//!
//! The server shares its cores with the client under measurement, so it has to be cheap and
//! punctual: each connection has a thread that sleeps to absolute deadlines, and objects go from
//! the page cache to the socket by `sendfile`. Tests run a [`Server`] in their own process.
//! Benchmarks run a [`ChildServer`], which keeps its CPU time and memory out of their figures.

mod api;
mod connection;
mod control;
mod faults;
mod http;
mod list;
mod model;
mod multipart;
mod pace;
mod server;
mod stats;
mod store;
mod wire;
mod xml;

#[allow(unused_imports, reason = "each program that includes this uses a part")]
pub use self::{
    control::{AUTHORITY, ChildServer, serve, serve_if_child},
    faults::Faults,
    model::Model,
    server::Server,
    stats::Stats,
};
