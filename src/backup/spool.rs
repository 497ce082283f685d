//! Finds batches in a backup's packs, and downloads them to a temporary file.
//!
//! A pack has pieces of many partitions, and a partition is read in order. So each pack is read once, for all of them.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use rangemap::{RangeMap, RangeSet};

use super::journal::JournalObject;
use super::pack::{self, Pack, PackExtent};
use super::{Backup, relisting};
use crate::format::{Batch, EpochHistory};
use crate::log::snapshot::{offset_set, overlap, without};
use crate::storage::{BULK_READS, TopicIdPartition};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result, disk};

/// Packs that are downloaded at once. They have up to 16 MiB each, and fill a link of about 1 GiB/s.
const DOWNLOADS: usize = 12;

/// The heads of a backup's packs, at one listing.
#[derive(Default)]
pub(crate) struct Packs {
    /// By key.
    pub(super) all: BTreeMap<String, Arc<Pack>>,
    /// Each extent's pack, and its place in that.
    extents: HashMap<TopicIdPartition, Vec<(Arc<Pack>, usize)>>,
    /// An error for each head that cannot be read.
    pub(crate) problems: Vec<Error>,
}

impl Packs {
    pub(crate) async fn list(backup: &Backup) -> Result<Self> {
        Self::default().relisted(backup).await
    }

    /// Reads only the heads that it lacks.
    pub(crate) async fn relisted(&self, backup: &Backup) -> Result<Self> {
        let known = &Mutex::new(self.all.clone());
        let open =
            |object: JournalObject| async move {
                if let Some(pack) = known.lock().get(&object.listed.key) {
                    return Ok(Ok(pack.clone()));
                }
                match Pack::open(&backup.bucket, &object).await.map(Arc::new) {
                    Err(error) if !error.is_undecodable() => Err(error),
                    pack => Ok(pack
                        .inspect(|pack| _ = known.lock().insert(object.listed.key, pack.clone()))),
                }
            };
        let list = || async {
            let objects = backup.journals().await?.into_iter().flat_map(|j| j.objects);
            let objects = Vec::from_iter(objects.filter(JournalObject::has_batches));
            stream::iter(objects)
                .map(open)
                .buffered(BULK_READS)
                .try_collect::<Vec<_>>()
                .await
        };
        let mut packs = Self::default();
        for pack in relisting(list).await? {
            let Ok(pack) = pack.map_err(|error| packs.problems.push(error)) else {
                continue;
            };
            for (place, extent) in pack.head.extents.iter().enumerate() {
                let own = packs.extents.entry(extent.partition.clone()).or_default();
                own.push((pack.clone(), place));
            }
            packs.all.insert(pack.bundle.key().to_owned(), pack);
        }
        Ok(packs)
    }

    /// The extents that have offsets of a log with `history`, each with those offsets.
    fn live<'a>(
        &'a self,
        partition: &TopicIdPartition,
        history: &'a EpochHistory,
    ) -> impl Iterator<Item = (&'a Arc<Pack>, &'a PackExtent, Range<i64>)> + use<'a> {
        let all = self.extents.get(partition).into_iter().flatten();
        all.filter_map(|(pack, place)| {
            let extent = &pack.head.extents[*place];
            let mut runs = history.runs(extent.offsets.clone());
            Some((pack, extent, runs.find(|run| run.0 == extent.epoch)?.1))
        })
    }

    pub(crate) fn offsets(
        &self,
        partition: &TopicIdPartition,
        history: &EpochHistory,
    ) -> RangeSet<i64> {
        offset_set(self.live(partition, history).map(|(.., offsets)| offsets))
    }

    /// About the bytes that they have of a log's `offsets`.
    pub(crate) fn bytes(&self, wanted: &PackedRange) -> u64 {
        let live = self.live(&wanted.partition, &wanted.history);
        let needed = live.filter(|(.., offsets)| wanted.offsets.overlaps(offsets));
        needed
            .map(|(_, extent, _)| extent.bytes.end.saturating_sub(extent.bytes.start))
            .sum()
    }
}

/// Offsets of a log that no segment has.
#[derive(Debug, Clone)]
pub(crate) struct PackedRange {
    pub(crate) partition: TopicIdPartition,
    pub(crate) history: EpochHistory,
    pub(crate) offsets: RangeSet<i64>,
}

/// Extents on disk. The file has no name, so nothing is left of it after a kill.
pub(crate) struct Spool {
    folder: PathBuf,
    file: Option<Arc<Mutex<File>>>,
    /// By offset, where the extent is in the file.
    places: HashMap<TopicIdPartition, RangeMap<i64, Range<u64>>>,
    /// An error for each extent whose batches cannot be read.
    pub(crate) problems: Vec<Error>,
}

impl Spool {
    /// Its file will be in `folder`.
    pub(crate) fn new(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            file: None,
            places: HashMap::new(),
            problems: Vec::new(),
        }
    }

    /// Downloads what `packs` have of `wanted`. A running cluster may merge them meanwhile, or drop what segments have
    /// come to cover.
    pub(crate) async fn fill(
        &mut self,
        backup: &Backup,
        packs: &Packs,
        wanted: &[PackedRange],
        progress: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<()> {
        let mut newer = None;
        while !self
            .fill_from(newer.as_ref().unwrap_or(packs), wanted, progress)
            .await?
        {
            let known = newer.as_ref().unwrap_or(packs);
            let listed = known.relisted(backup).await?;
            if listed.all.keys().eq(known.all.keys()) {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    "the store lists a pack that it does not have",
                ));
            }
            newer = Some(listed);
        }
        Ok(())
    }

    /// Returns whether every pack was still there.
    async fn fill_from(
        &mut self,
        packs: &Packs,
        wanted: &[PackedRange],
        progress: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<bool> {
        let mut chosen = BTreeMap::<&str, (Arc<Pack>, Vec<PackExtent>)>::new();
        for wanted in wanted {
            let mut left = without(&wanted.offsets, &self.offsets(&wanted.partition));
            for (pack, extent, offsets) in packs.live(&wanted.partition, &wanted.history) {
                if left.overlaps(&offsets) {
                    left.remove(offsets.clone());
                    let own = chosen
                        .entry(pack.bundle.key())
                        .or_insert((pack.clone(), Vec::new()));
                    own.1.push(PackExtent {
                        offsets,
                        ..extent.clone()
                    });
                }
            }
        }
        let read = |(pack, extents): (Arc<Pack>, Vec<PackExtent>)| async move {
            let bytes = pack.read(&extents).await;
            (pack, extents, bytes)
        };
        let reads = Vec::from_iter(chosen.into_values().map(read));
        let mut reads = stream::iter(reads).buffer_unordered(DOWNLOADS);
        let mut is_whole = true;
        while let Some((pack, extents, bytes)) = reads.next().await {
            match bytes {
                Err(error) if error.kind() == ErrorKind::NotFound => is_whole = false,
                Err(error) if error.is_loss() => progress(self.salvage(&pack, extents).await?),
                bytes => progress(self.append(extents, bytes?).await?),
            }
        }
        Ok(is_whole)
    }

    /// Reads each extent of a damaged pack by itself, so that what is lost does not depend on what else a node needs.
    async fn salvage(&mut self, pack: &Pack, extents: Vec<PackExtent>) -> Result<u64> {
        let mut added = 0;
        for extent in extents {
            match pack.read(std::slice::from_ref(&extent)).await {
                Err(error) if error.is_loss() => {
                    self.problems.push(error.context(&extent.partition))
                }
                bytes => added += self.append(vec![extent], bytes?).await?,
            }
        }
        Ok(added)
    }

    /// Returns the bytes that it has added.
    async fn append(&mut self, extents: Vec<PackExtent>, pieces: Vec<Bytes>) -> Result<u64> {
        let file = self.file.clone();
        let folder = self.folder.clone();
        let sizes = Vec::from_iter(pieces.iter().map(|piece| piece.len() as u64));
        let write = move || {
            let new = || tempfile::tempfile_in(&folder).map(|file| Arc::new(Mutex::new(file)));
            let file = file.map_or_else(new, Ok)?;
            let start = file.lock().seek(SeekFrom::End(0))?;
            pieces
                .iter()
                .try_for_each(|piece| file.lock().write_all(piece))?;
            Ok((file, start))
        };
        let written = blocking(move || Ok(write())).await?;
        let (file, start) = written.map_err(|error| disk::write_error(&self.folder, error))?;
        let mut position = start;
        for (extent, size) in extents.into_iter().zip(sizes) {
            let places = self.places.entry(extent.partition).or_default();
            places.insert(extent.offsets, position..position + size);
            position += size;
        }
        self.file = Some(file);
        Ok(position - start)
    }

    pub(crate) fn offsets(&self, partition: &TopicIdPartition) -> RangeSet<i64> {
        let places = self
            .places
            .get(partition)
            .into_iter()
            .flat_map(RangeMap::iter);
        places.map(|(offsets, _)| offsets.clone()).collect()
    }

    /// The batches of the extent that has the first of `offsets`, and the offset at which they end.
    pub(crate) async fn read(
        &self,
        partition: &TopicIdPartition,
        offsets: Range<i64>,
    ) -> Result<Option<(Vec<Batch>, i64)>> {
        let place = self
            .places
            .get(partition)
            .and_then(|all| all.get_key_value(&offsets.start));
        let Some(((own, place), file)) = place.zip(self.file.clone()) else {
            return Ok(None);
        };
        let offsets = overlap(own, &offsets);
        let place = place.clone();
        blocking(move || {
            let mut bytes = vec![0; (place.end - place.start) as usize];
            let mut file = file.lock();
            file.seek(SeekFrom::Start(place.start))?;
            file.read_exact(&mut bytes)?;
            drop(file);
            Ok(Some((pack::batches(bytes.into(), &offsets)?, offsets.end)))
        })
        .await
    }
}
