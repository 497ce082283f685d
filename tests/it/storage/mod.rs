//! [`Bucket`](segue::storage::Bucket): what it stores, and what it does when the store fails.

mod conformance;
#[cfg(feature = "s3")]
mod credentials;
mod limits;
#[cfg(feature = "s3")]
mod listings;
mod manifest;
#[cfg(feature = "s3")]
mod network;
#[cfg(feature = "s3")]
mod quirks;
mod retry;
#[cfg(feature = "s3")]
mod settings;
#[cfg(feature = "s3")]
mod statuses;
#[cfg(all(feature = "s3", feature = "gcs", feature = "azure"))]
mod tokens;
mod upload;
