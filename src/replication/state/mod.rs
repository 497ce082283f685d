//! What replication must remember across restarts: cursors and start policies.
//!
//! A [`StateStore`] holds bytes by key and offers one guarantee, compare-and-swap. [`record`] makes
//! those bytes checked and unique, [`key`] says where each lives, and [`cursor`] and [`policy`] give
//! them meaning. Nothing is cached: every answer comes from the store, so "not loaded yet" cannot
//! be mistaken for "not set".

mod cursor;
mod group;
mod holds;
mod key;
mod owner;
mod policy;
mod record;
mod saved;
mod store;

use std::sync::Arc;

use futures::future::join_all;
use object_store::ObjectStore;

use self::group::Groups;
use self::key::Scope;
use self::record::{Records, is_present};
use self::store::{FolderStore, MemoryStore, ObjectsStore};
use crate::Result;
use crate::storage::StoreOptions;
use crate::storage::client::{Backend, Client};
use crate::storage::location::Location;
use crate::storage::partition::check_name;

pub(super) use self::key::ROOT;
pub use self::owner::Cursor;
pub use self::policy::{PolicyScope, StartAt};
pub use self::saved::SavedCursor;
pub use self::store::{StateStore, StateValue};

/// The cluster of a host that names none.
const DEFAULT_CLUSTER: &str = "default";

/// The durable cursors and start policies of one cluster. It is cheap to clone.
///
/// Everything is kept under `segue-state/`, so the store may also hold segments.
///
/// ```
/// use segue::format::{EpochHistory, Position, Uuid};
/// use segue::replication::State;
/// use segue::storage::TopicIdPartition;
///
/// # #[tokio::main]
/// # async fn main() -> segue::Result<()> {
/// let state = State::in_memory();
/// let orders = TopicIdPartition::new(Uuid::random(), "orders", 0)?;
/// let history = EpochHistory::new([(1, 0)])?;
///
/// let mut cursor = state.create_cursor(&orders, "mirror", Position::at(0), &history).await?;
/// cursor.save(Position::new(500, 1), &history).await?;
///
/// let slowest = state.slowest_cursor(&orders).await?;
/// assert_eq!(slowest.map(|cursor| cursor.position.offset), Some(500));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct State {
    records: Records,
    groups: Arc<Groups>,
    scope: Scope,
}

impl std::fmt::Debug for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("State")
            .field("cluster", &self.scope.cluster)
            .field("namespace", &self.scope.namespace())
            .finish_non_exhaustive()
    }
}

impl State {
    /// Opens the state at an `s3://`, `gs://`, `az://` or `file://` URL, or a folder.
    ///
    /// An S3 store must honour conditional writes, and a folder's file system must honour locks.
    pub async fn open(store: &str, options: &StoreOptions) -> Result<Self> {
        let store: Arc<dyn StateStore> = match Location::parse(store)? {
            Location::Folder(folder) => Arc::new(FolderStore::open(&folder, options).await?),
            bucket => Arc::new(ObjectsStore::new(bucket.connect(options).await?)),
        };
        Ok(Self::new(store))
    }

    /// Keeps the state in an object store that has conditional writes by ETag.
    ///
    /// object_store's `LocalFileSystem` has none: give a folder to [`open`](Self::open).
    pub fn from_store(store: Arc<dyn ObjectStore>, options: &StoreOptions) -> Result<Self> {
        let name = store.to_string();
        let client = Client::new(Backend::new(store, name), options)?;
        Ok(Self::new(Arc::new(ObjectsStore::new(client))))
    }

    /// Keeps the state in a store of the host's own.
    pub fn new(store: Arc<dyn StateStore>) -> Self {
        let scope = Scope::of_cluster(DEFAULT_CLUSTER);
        Self {
            records: Records::new(store),
            groups: Groups::new(scope.groups()),
            scope,
        }
    }

    /// State that is lost with its last handle, for tests.
    pub fn in_memory() -> Self {
        Self::new(Arc::new(MemoryStore::default()))
    }

    /// The same store as `cluster` sees it. Until this is called, the cluster is `default`.
    ///
    /// Clusters share [`PolicyScope::GlobalTopic`] policies and nothing else. A cluster is named by
    /// the rules for a topic.
    pub fn with_cluster(&self, cluster: &str) -> Result<Self> {
        check_name("cluster", cluster)?;
        let mut state = self.clone();
        if *state.scope.cluster != *cluster {
            state.scope.cluster = cluster.into();
            state.groups = Groups::new(state.scope.groups());
        }
        Ok(state)
    }

    /// The same cluster as `namespace` sees it: its topics have cursors and topic policies of their own.
    /// A namespace has any label of 1 to 1,024 bytes, such as `tenant/ns`.
    ///
    /// What was stored outside any namespace keeps its meaning. Such a cursor is still used by the topic
    /// whose id it has, and such a topic policy applies where the namespace has none.
    pub fn with_namespace(&self, namespace: &str) -> Result<Self> {
        Ok(self.within(self.scope.with_namespace(namespace)?))
    }

    /// Sets the policy of `scope`, even over a damaged one. Cursors that exist do not move.
    pub async fn set_start_policy(&self, scope: &PolicyScope, start_at: StartAt) -> Result<()> {
        let key = self.scope.policy(scope)?;
        let set = self
            .records
            .update::<policy::StoredPolicy, _>(&key, |found| {
                is_present(found)?;
                Ok(Some(policy::StoredPolicy { start_at }))
            });
        set.await.map(drop)
    }

    /// The policy that is set on `scope` itself.
    pub async fn start_policy(&self, scope: &PolicyScope) -> Result<Option<StartAt>> {
        let key = self.scope.policy(scope)?;
        let stored = self.records.read::<policy::StoredPolicy>(&key).await?;
        Ok(stored.map(|stored| stored.start_at))
    }

    /// Removes the policy of `scope`, even a damaged one, and says whether there was one.
    pub async fn remove_start_policy(&self, scope: &PolicyScope) -> Result<bool> {
        let key = self.scope.policy(scope)?;
        let present = is_present(self.records.read::<policy::StoredPolicy>(&key).await)?;
        if present {
            self.records.store.delete(&key).await?;
        }
        Ok(present)
    }

    /// Where a new cursor on `topic` in `namespace` starts, and the scope that decided it.
    ///
    /// The first that is set wins: the topic's policy in this cluster, its global one, the
    /// namespace's, the broker's. With none, it is [`StartAt::Latest`] and no scope. In a
    /// [namespace](Self::with_namespace), the topic's policies there come before those outside it.
    ///
    /// # Errors
    ///
    /// A policy that could have decided and cannot be read is an error; it is never passed over.
    pub async fn resolve_start(
        &self,
        namespace: Option<&str>,
        topic: Option<&str>,
    ) -> Result<(StartAt, Option<PolicyScope>)> {
        let outer = self.scope.outer().map(|scope| self.within(scope));
        let mut levels = Vec::new();
        for (state, topic) in [self]
            .into_iter()
            .chain(&outer)
            .filter_map(|state| Some((state, topic?)))
        {
            let scopes = [PolicyScope::Topic, PolicyScope::GlobalTopic];
            levels.extend(scopes.map(|scope| (state, scope(topic.to_owned()))));
        }
        let namespace = namespace.or(self.scope.namespace());
        levels.extend(namespace.map(|label| (self, PolicyScope::Namespace(label.to_owned()))));
        levels.push((self, PolicyScope::Broker));
        let reads = Vec::from_iter(
            levels
                .iter()
                .map(|(state, scope)| state.start_policy(scope)),
        );
        let policies = join_all(reads).await;
        for ((_, scope), policy) in levels.into_iter().zip(policies) {
            if let Some(start_at) = policy? {
                return Ok((start_at, Some(scope)));
            }
        }
        Ok((StartAt::default(), None))
    }

    fn within(&self, scope: Scope) -> Self {
        Self {
            scope,
            ..self.clone()
        }
    }
}

/// Reads `data` as a record: as it is, and with a valid checksum, which the fuzzer would never find
/// by chance.
#[cfg(fuzzing)]
pub(crate) fn fuzz(data: &[u8]) {
    for bytes in [data, &record::seal(data)[..]] {
        let _ = record::decode::<saved::StoredCursor>("key", bytes);
        let _ = record::decode::<group::StoredGroup>("key", bytes);
        let _ = record::decode::<policy::StoredPolicy>("key", bytes);
    }
}
