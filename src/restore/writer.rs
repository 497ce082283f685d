//! Writes the new cluster's directories. None can be started until all are written.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures::{StreamExt, TryStreamExt, stream};

use super::cluster::Cluster;
use super::directory::Directory;
use super::origin::Origin;
use super::takeover::Takeover;
use crate::backup::spool::Spool;
use crate::task::blocking;
use crate::{Error, ErrorKind, Result, Segue, disk};

/// Folders that are written at once. Each waits for several syncs.
const WRITES_AT_ONCE: usize = 32;

pub(super) struct DirectoryWriter {
    pub(super) segue: Segue,
    pub(super) origin: Option<Origin>,
    pub(super) cluster: Cluster,
    /// It is not empty.
    pub(super) directories: Arc<[Directory]>,
    pub(super) accepts_holes: bool,
}

impl DirectoryWriter {
    /// The packs are downloaded first, so that damage to one is a refusal before `takeover` or anything else has written.
    pub(super) async fn write(
        self,
        cluster_id: &str,
        script: Option<String>,
        takeover: Option<Takeover>,
        progress: &(dyn Fn(u64, u64) + Send + Sync),
    ) -> Result<()> {
        let origin = self.origin.as_ref();
        let mut had_owner = false;
        if let Some(takeover) = &takeover {
            had_owner = takeover.await_stop(cluster_id, origin).await?;
        }

        let held = self.cluster.held_by(&self.directories);
        let downloads = Vec::from_iter(held.iter().filter_map(|(folder, _)| folder.download()));
        // A pack's bytes count as they are downloaded, and again as they are written.
        let mut total = downloads
            .iter()
            .map(|download| download.segment_bytes())
            .sum::<u64>();
        if let Some(origin) = origin {
            let packed = downloads
                .iter()
                .map(|d| origin.packs.bytes(&d.source.wanted(d.offsets.clone())));
            total += 2 * packed.sum::<u64>();
        }
        let done = AtomicU64::new(0);
        let advance = |bytes| progress((done.fetch_add(bytes, Relaxed) + bytes).min(total), total);
        let scratch = &self.directories[0].path;
        let spool = match origin {
            Some(origin) => origin.spool(downloads, scratch, &advance).await?,
            None => Spool::new(scratch),
        };
        let on_loss = |problem: Error| {
            let message = format!("records are lost: {problem}");
            if !self.accepts_holes {
                return Err(Error::new(ErrorKind::Missing, message));
            }
            tracing::warn!("{message}");
            Ok(())
        };
        spool.problems.iter().cloned().try_for_each(on_loss)?;
        if let Some(takeover) = &takeover {
            takeover
                .claim(cluster_id, origin, self.cluster.backup_id, had_owner)
                .await?;
        }

        let directories = self.directories.clone();
        blocking(move || begin(&directories)).await?;
        let writes = held.iter().map(|(folder, places)| async {
            let dirs = places
                .iter()
                .map(|place| self.directories[*place].path.clone());
            let written = folder
                .write(dirs.collect(), &self.segue, &spool, &advance, &on_loss)
                .await;
            Ok::<_, Error>((
                written.map_err(|error| error.context(&folder.partition))?,
                places.clone(),
            ))
        });
        let writes = stream::iter(Vec::from_iter(writes)).buffer_unordered(WRITES_AT_ONCE);
        let written: Vec<_> = writes.try_collect().await?;

        let directories = self.directories;
        let metadata = self.cluster.metadata;
        let cluster_id = cluster_id.to_owned();
        blocking(move || {
            for (place, directory) in directories.iter().enumerate() {
                let own = written.iter().filter(|(_, places)| places.contains(&place));
                directory.write(
                    &metadata,
                    &Vec::from_iter(own.map(|(written, _)| written)),
                    script.as_deref(),
                )?;
            }
            directories
                .iter()
                .try_for_each(|directory| directory.finish(&cluster_id))
        })
        .await
    }
}

/// Keeps Kafka from starting, and deletes what an earlier run has written. It blocks.
fn begin(directories: &[Directory]) -> Result<()> {
    // Again, since a node may have been started while the bucket was read.
    let earlier = directories.iter().map(Directory::restored_partitions);
    let earlier = earlier.collect::<Result<Vec<_>>>()?;
    directories.iter().try_for_each(Directory::begin)?;
    let remove =
        |folder| fs::remove_dir_all(folder).map_err(|error| disk::write_error(folder, error));
    earlier
        .iter()
        .flatten()
        .map(AsRef::as_ref)
        .try_for_each(remove)
}
