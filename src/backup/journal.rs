//! The objects that one run of a broker has stored, and the cuts among them.

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};

use super::cut::Cut;
use super::pack::Pack;
use crate::format::Uuid;
use crate::storage::client::Listed;
use crate::storage::{BULK_READS, Bucket, Bundle};
use crate::{Error, ErrorKind, Result};

const FOLDER: &str = "backup";

/// The node of the journal in which a restore says where the new cluster's logs begin.
pub(crate) const RESTORE: i32 = -1;

/// A broker stores this many packs at once, so a pack may be listed before so many earlier ones.
pub(crate) const PACKS_AT_ONCE: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Pack,
    Merged,
    Cuts,
    Metadata,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Pack, Self::Merged, Self::Cuts, Self::Metadata];

    fn suffix(self) -> &'static str {
        match self {
            Self::Pack => "pack",
            Self::Merged => "merged",
            Self::Cuts => "cuts",
            Self::Metadata => "metadata",
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct JournalObject {
    pub(crate) kind: Kind,
    /// That of its last cut, or else when it was written.
    pub(crate) time: i64,
    /// If it has cuts: the time of the base cut that they follow.
    pub(crate) base: i64,
    pub(crate) listed: Listed,
}

impl JournalObject {
    fn parse(listed: Listed) -> Option<Self> {
        let (stem, suffix) = listed.key.rsplit('/').next()?.split_once('.')?;
        let (time, base) = stem.split_once('_')?;
        Some(Self {
            kind: Kind::ALL.into_iter().find(|kind| kind.suffix() == suffix)?,
            time: time.parse().ok()?,
            base: base.parse().ok()?,
            listed,
        })
    }

    pub(crate) fn has_batches(&self) -> bool {
        matches!(self.kind, Kind::Pack | Kind::Merged)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Journal {
    pub(crate) bucket: Bucket,
    pub(crate) backup: Uuid,
    pub(crate) node: i32,
    pub(crate) began: i64,
    /// By time, as they were listed.
    pub(crate) objects: Vec<JournalObject>,
}

/// A base cut, and those that follow it.
#[derive(Debug, Default)]
pub(crate) struct CutChain {
    pub(crate) cuts: Vec<Cut>,
    /// Why the later ones cannot be had, if they should be there.
    pub(crate) problem: Option<Error>,
}

impl Journal {
    pub(crate) fn new(bucket: &Bucket, backup: Uuid, node: i32, began: i64) -> Self {
        Self {
            bucket: bucket.clone(),
            backup,
            node,
            began,
            objects: Vec::new(),
        }
    }

    /// Lists those of a backup, oldest first.
    pub(crate) fn all(bucket: &Bucket, backup: Uuid) -> BoxFuture<'_, Result<Vec<Self>>> {
        Box::pin(async move {
            let parse = |folder: &String| {
                let (node, began) = folder.rsplit('/').next()?.split_once('_')?;
                Some(Self::new(
                    bucket,
                    backup,
                    node.parse().ok()?,
                    began.parse().ok()?,
                ))
            };
            let folders = bucket
                .client()
                .list_folders(&format!("{FOLDER}/{backup}/"))
                .await?;
            let mut all = Vec::from_iter(folders.iter().filter_map(parse));
            all.sort_unstable_by_key(|journal| (journal.began, journal.node));
            let lists = stream::iter(all).map(Self::listed).buffered(BULK_READS);
            lists.try_collect().await
        })
    }

    /// With the objects that it has now.
    pub(crate) async fn listed(mut self) -> Result<Self> {
        let listed = self
            .bucket
            .client()
            .list(&self.folder(), None)
            .collect()
            .await?;
        self.objects = listed
            .into_iter()
            .filter_map(JournalObject::parse)
            .collect();
        Ok(self)
    }

    pub(crate) fn folder(&self) -> String {
        format!("{FOLDER}/{}/{}_{}", self.backup, self.node, self.began)
    }

    pub(crate) fn key(&self, kind: Kind, time: i64, base: i64) -> String {
        format!("{}/{time:013}_{base}.{}", self.folder(), kind.suffix())
    }

    pub(crate) fn of(&self, kind: Kind) -> impl DoubleEndedIterator<Item = &JournalObject> {
        self.objects
            .iter()
            .filter(move |object| object.kind == kind)
    }

    /// The times of its base cuts, in order.
    pub(crate) fn bases(&self) -> Vec<i64> {
        let with_cuts = self.of(Kind::Cuts).chain(self.of(Kind::Pack));
        let mut bases = Vec::from_iter(with_cuts.map(|object| object.base));
        bases.sort_unstable();
        bases.dedup();
        bases
    }

    /// The time of its last cut.
    pub(crate) fn ended(&self) -> i64 {
        let with_cuts = self.of(Kind::Cuts).chain(self.of(Kind::Pack));
        with_cuts.fold(self.began, |time, object| time.max(object.time))
    }

    /// The cuts of `base` that have been moved out of their packs.
    pub(crate) fn moved(&self, base: i64) -> Option<&JournalObject> {
        self.of(Kind::Cuts).rfind(|object| object.base == base)
    }

    /// Stores a base cut and those that follow it, apart from any pack.
    pub(crate) async fn put_cuts(&self, cuts: Vec<Cut>) -> Result<()> {
        let Some((base, last)) = cuts.first().zip(cuts.last()) else {
            return Ok(());
        };
        let key = self.key(Kind::Cuts, last.time, base.time);
        Bundle::put(&self.bucket, &key, cuts, Vec::new()).await
    }

    /// The cuts from `base` to `until`.
    pub(crate) async fn chain(&self, base: i64, until: i64) -> Result<CutChain> {
        let mut chain = CutChain::default();
        match self.read_chain(base, until, &mut chain.cuts).await {
            Err(error) if error.is_undecodable() || error.kind() == ErrorKind::Missing => {
                chain.problem = Some(error);
            }
            outcome => outcome?,
        }
        chain.cuts.retain(|cut| cut.time <= until);
        Ok(chain)
    }

    async fn read_chain(&self, base: i64, until: i64, cuts: &mut Vec<Cut>) -> Result<()> {
        if let Some(moved) = self.moved(base) {
            *cuts = Bundle::open(&self.bucket, &moved.listed).await?.0;
        }
        let times = cuts.last().map_or(base, |last| last.time + 1)..=until;
        let packs = self
            .of(Kind::Pack)
            .filter(|pack| pack.base == base && times.contains(&pack.time));
        let packs = Vec::from_iter(packs.map(|object| Pack::open(&self.bucket, object)));
        let mut left = packs.len();
        let mut packs = stream::iter(packs).buffered(BULK_READS);
        while let Some(pack) = packs.try_next().await? {
            let last = cuts.last().map(|last| last.time);
            let Some(cut) = pack.head.cut.filter(|cut| cut.follows == last) else {
                break;
            };
            cuts.push(cut);
            left -= 1;
        }
        if left >= PACKS_AT_ONCE {
            let last = cuts.last().map_or(base, |last| last.time);
            let message = format!("{}: the pack after {last} is missing", self.folder());
            return Err(Error::new(ErrorKind::Missing, message));
        }
        Ok(())
    }
}
