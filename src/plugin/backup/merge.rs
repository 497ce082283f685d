//! Merges small packs, and drops from all what segments have come to cover or the window has passed.
//!
//! A pack is deleted only once what is still needed of it is in another. Two brokers that merge the same packs then only
//! store some batches twice.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, stream};

use super::horizon::Horizon;
use super::{BrokerBackup, PACK_BYTES};
use crate::backup::journal::{Journal, JournalObject, Kind};
use crate::backup::owner_key;
use crate::backup::pack::{self, Draft, Pack, PackExtent};
use crate::log::RemoteLog;
use crate::storage::{Bundle, LEASE, TopicIdPartition};
use crate::{ErrorKind, Result};

/// A pack of this size is worth a request of its own to a restore, and is left where it is.
const LARGE: u64 = 4 << 20;

/// Below this size a pack costs less to merge than to keep.
const TINY: u64 = 256 << 10;

/// A pack is written again once it has this many times the bytes that are needed. That adds a third to the uploads at most.
const SPARSE: u64 = 4;

/// Packs or partitions that are read at once.
const AT_ONCE: usize = 4;

/// The offsets that a partition's segments have under each epoch.
type Covered = Vec<(i32, Range<i64>)>;

pub(super) struct Merger {
    shared: Arc<BrokerBackup>,
    /// Each is listed once, and again after [`forget`](Self::forget) unless the broker leads it.
    logs: HashMap<TopicIdPartition, RemoteLog>,
    /// When packs were last looked at.
    last: i64,
}

/// One call of [`Merger::merge`].
struct MergePass<'a> {
    own: &'a Journal,
    /// Just before the window.
    time: i64,
    horizon: Option<Arc<Horizon>>,
    covered: HashMap<TopicIdPartition, Covered>,
    /// What is needed of the packs that have been read, and those packs' keys.
    kept: Vec<(PackExtent, Bytes)>,
    emptied: Vec<String>,
    written: i64,
}

impl Merger {
    pub(super) fn new(shared: Arc<BrokerBackup>) -> Self {
        Self {
            shared,
            logs: HashMap::new(),
            last: 0,
        }
    }

    pub(super) fn forget(&mut self) {
        self.logs.clear();
    }

    /// Merges into `own`. The cuts of `packs` have been moved out, and `adopted` are those of journals that have ended.
    pub(super) async fn merge(
        &mut self,
        own: &Journal,
        packs: Vec<JournalObject>,
        adopted: Vec<JournalObject>,
        now: i64,
    ) -> Result<()> {
        let window = self.shared.window;
        let last = self.last;
        // A pack is looked at each time its age has doubled, and at least every hour.
        let turn = |age: i64| (age.max(1).ilog2(), age / window.expiry_interval());
        let is_due = |pack: &JournalObject| turn(now - pack.time) != turn(last - pack.time);
        let (merged, others) = choose(packs);
        let must_merge = |pack: JournalObject| (pack.listed.size < LARGE, pack);
        let all = merged.into_iter().map(|pack| (true, pack));
        let all = all.chain(others.into_iter().filter(is_due).map(|pack| (false, pack)));
        let open = |(must_merge, object): (bool, JournalObject)| async move {
            (must_merge, Pack::open(&own.bucket, &object).await)
        };
        let opens = Vec::from_iter(all.chain(adopted.into_iter().map(must_merge)).map(open));

        let mut pass = MergePass {
            own,
            time: now - window.retention(),
            horizon: self.shared.horizon.lock().clone(),
            covered: HashMap::new(),
            kept: Vec::new(),
            emptied: Vec::new(),
            written: 0,
        };
        let mut opens = stream::iter(opens).buffered(AT_ONCE);
        while let Some((must_merge, pack)) = opens.next().await {
            match async { self.look_at(&mut pass, pack?, must_merge).await }.await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) if error.is_undecodable() || error.is_missing_key() => {
                    tracing::warn!(%error, "a pack cannot be merged, and is kept");
                }
                outcome => outcome?,
            }
            if pass
                .kept
                .iter()
                .map(|(_, bytes)| bytes.len())
                .sum::<usize>()
                >= PACK_BYTES / 2
            {
                self.flush(&mut pass).await?;
            }
        }
        self.flush(&mut pass).await?;
        self.last = now;
        Ok(())
    }

    async fn look_at(
        &mut self,
        pass: &mut MergePass<'_>,
        pack: Pack,
        must_merge: bool,
    ) -> Result<()> {
        self.learn_segments(pass, &pack.head.extents).await;
        let mut needed = Vec::new();
        let mut bytes = 0.0;
        let mut has_expired = false;
        for extent in &pack.head.extents {
            let partition = &extent.partition;
            let all = extent.offsets.clone();
            let within = |horizon: &Arc<Horizon>| {
                horizon.needed(partition, extent.epoch, all.clone(), extent.time)
            };
            let mut offsets = pass.horizon.as_ref().map_or(all.clone(), within);
            has_expired |= offsets != all;
            let mut covered = pass.covered.get(partition).into_iter().flatten();
            let stretch =
                covered.find(|(epoch, own)| *epoch == extent.epoch && own.contains(&offsets.start));
            offsets.start = stretch.map_or(offsets.start, |(_, own)| own.end);
            if !offsets.is_empty() {
                let share = (offsets.end - offsets.start) as f64 / (all.end - all.start) as f64;
                bytes += share * extent.bytes.end.saturating_sub(extent.bytes.start) as f64;
                needed.push(PackExtent {
                    offsets,
                    ..extent.clone()
                });
            }
        }
        if !(must_merge
            || has_expired
            || needed.is_empty()
            || bytes as u64 * SPARSE < pack.bundle.size)
        {
            return Ok(());
        }
        let mut kept = Vec::new();
        for (bytes, extent) in pack.read(&needed).await?.into_iter().zip(needed) {
            let batches =
                pack::batches(bytes, &extent.offsets).map_err(|e| e.context(pack.bundle.key()))?;
            kept.push((
                extent,
                Vec::from_iter(batches.iter().map(|b| &b.bytes()[..]))
                    .concat()
                    .into(),
            ));
        }
        pass.kept.extend(kept);
        pass.emptied.push(pack.bundle.key().to_owned());
        Ok(())
    }

    /// Finds the offsets that segments cover. A compacted segment counts only once it is older than the window. If a
    /// partition cannot be listed, nothing of it counts as covered.
    async fn learn_segments(&mut self, pass: &mut MergePass<'_>, extents: &[PackExtent]) {
        let segue = &self.shared.context.segue;
        let time = pass.time;
        let mut lists = Vec::new();
        for partition in extents.iter().map(|extent| &extent.partition) {
            if pass.covered.contains_key(partition) {
                continue;
            }
            pass.covered.insert(partition.clone(), Vec::new());
            let log = self.logs.entry(partition.clone());
            let log = log
                .or_insert_with(|| segue.unloaded_log(partition.clone()))
                .clone();
            lists.push(async move {
                let stored = log.known_snapshot().await.ok()?.as_of(time);
                Some((
                    log.partition().clone(),
                    stored.contents.stretches().collect(),
                ))
            });
        }
        let found = stream::iter(lists).buffer_unordered(4 * AT_ONCE);
        pass.covered
            .extend(found.collect::<Vec<_>>().await.into_iter().flatten());
    }

    async fn flush(&self, pass: &mut MergePass<'_>) -> Result<()> {
        let mut kept = std::mem::take(&mut pass.kept);
        let mut draft = Draft::default();
        kept.sort_by_cached_key(|(e, _)| (e.partition.clone(), e.epoch, e.offsets.start));
        for (mut extent, bytes) in kept {
            let before = draft.head.extents.last();
            let before =
                before.filter(|e| (&e.partition, e.epoch) == (&extent.partition, extent.epoch));
            extent.offsets.start = extent
                .offsets
                .start
                .max(before.map_or(0, |e| e.offsets.end));
            if !extent.offsets.is_empty() {
                let batches = pack::batches(bytes.clone(), &extent.offsets)?;
                let new = &bytes[bytes.len() - batches.iter().map(|b| b.size()).sum::<usize>()..];
                draft.add(
                    &extent.partition,
                    extent.epoch,
                    extent.offsets,
                    new,
                    extent.time,
                );
            }
        }
        let context = &self.shared.context;
        let own = pass.own;
        if !draft.head.extents.is_empty() {
            let key = own.key(Kind::Merged, context.now(), pass.written);
            Bundle::put(&own.bucket, &key, draft.head, draft.body).await?;
            pass.written += 1;
        }
        if !pass.emptied.is_empty() {
            context.claim(&owner_key(own.backup), LEASE).await?;
        }
        own.bucket
            .delete_keys(std::mem::take(&mut pass.emptied))
            .await
    }
}

/// Parts the packs that are to be merged from the others. A pack is merged once those that are smaller have half its size
/// together, so a batch is written a few times at most before its pack is large.
fn choose(mut packs: Vec<JournalObject>) -> (Vec<JournalObject>, Vec<JournalObject>) {
    packs.sort_by_key(|pack| pack.listed.size);
    let mut total = 0;
    let mut count = 0;
    for (place, pack) in packs
        .iter()
        .take_while(|pack| pack.listed.size < LARGE)
        .enumerate()
    {
        if place > 0 && pack.listed.size <= TINY.max(2 * total) {
            count = place + 1;
        }
        total += pack.listed.size;
    }
    let others = packs.split_off(count);
    (packs, others)
}
