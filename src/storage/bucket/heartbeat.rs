//! Heartbeats: an empty object for each broker, `brokers/<digest of its cluster id>/<node id>`, that it writes again
//! and again. They tell a cluster that is idle from one that is gone.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::Bucket;
use crate::format::Uuid;
use crate::{Error, ErrorKind, Result};

const FOLDER: &str = "brokers";

/// When each cluster was last heard from, by the store's clock.
#[derive(Debug, Default)]
pub(crate) struct Heartbeats(HashMap<Uuid, SystemTime>);

impl Heartbeats {
    /// At S3's prices this costs a broker about $0.43 a month.
    pub(crate) const INTERVAL: Duration = Duration::from_secs(30);

    pub(crate) async fn beat(bucket: &Bucket, cluster: &str, node: i32) -> Result<()> {
        let key = format!("{FOLDER}/{}/{node}", Uuid::from_name(cluster.as_bytes()));
        let client = bucket.client();
        client.put(&client.path(&key)?, Bytes::new()).await
    }

    pub(crate) async fn list(bucket: &Bucket) -> Result<Self> {
        let mut all = HashMap::new();
        for object in bucket.client().list(FOLDER, None).collect().await? {
            if let Some(cluster) = object.key.split('/').nth(1).and_then(|id| id.parse().ok()) {
                let newest = all.entry(cluster).or_insert(object.modified);
                *newest = object.modified.max(*newest);
            }
        }
        Ok(Self(all))
    }

    /// The last of `cluster`, or of any if that is not known.
    pub(crate) fn last(&self, cluster: Option<&str>) -> Option<SystemTime> {
        match cluster {
            Some(id) => self.0.get(&Uuid::from_name(id.as_bytes())).copied(),
            None => self.0.values().max().copied(),
        }
    }

    /// The time by the store's clock, which this machine's may be far from.
    pub(crate) async fn now(bucket: &Bucket) -> Result<SystemTime> {
        let client = bucket.client();
        let folder = format!("segue-check/{}", Uuid::random());
        let path = client.path(&format!("{folder}/clock"))?;
        client.put(&path, Bytes::new()).await?;
        let listed = client.list(&folder, None).collect().await?;
        client.delete(&[path]).await?;
        let lacking = || {
            Error::new(
                ErrorKind::Unsupported,
                "a listing lacks what was just written",
            )
        };
        Ok(listed.first().ok_or_else(lacking)?.modified)
    }
}
