//! Single-flight loads: concurrent callers for one key share one load.
//!
//! moka's own `try_get_with` runs in the first caller's future and dies with it, and its
//! `invalidate` misses a load in flight. Here a load is a task, and one that was forgotten midway
//! is not kept.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::Result;
use crate::task::{Tasks, catch_panic};

/// The outcome of a load. Dropping it does not stop the load.
pub(crate) type Flight<V> = Shared<BoxFuture<'static, Result<V>>>;

/// The loads in flight, by key.
pub(crate) struct Flights<K, V> {
    table: Arc<Mutex<LoadsByKey<K, V>>>,
    tasks: Tasks,
}

/// Each load's task owns a token. That distinguishes it from a later load of the same key, and
/// shows when it has died with its runtime.
type LoadsByKey<K, V> = HashMap<K, (Weak<()>, Flight<V>)>;

/// Whether a caller started a load or joined one in flight.
pub(crate) enum Load<V> {
    Started(Flight<V>),
    Joined(Flight<V>),
}

impl<V> Load<V> {
    pub(crate) fn flight(self) -> Flight<V> {
        let (Self::Started(flight) | Self::Joined(flight)) = self;
        flight
    }
}

impl<K, V> Default for Flights<K, V> {
    fn default() -> Self {
        Self {
            table: Arc::default(),
            tasks: Tasks::default(),
        }
    }
}

impl<K, V> Flights<K, V>
where
    K: Clone + Eq + Hash + Send + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// Joins the load of `key`, or starts `load`. Its value is given to `keep` before any waiter
    /// has it, unless the key was forgotten meanwhile.
    pub(crate) fn start_or_join(
        &self,
        key: K,
        load: impl Future<Output = Result<V>> + Send + 'static,
        keep: impl FnOnce(&V) + Send + 'static,
    ) -> Load<V> {
        let mut table = self.table.lock();
        if let Some((_, flight)) = table
            .get(&key)
            .filter(|(token, _)| token.strong_count() > 0)
        {
            return Load::Joined(flight.clone());
        }
        let token = Arc::new(());
        let alive = Arc::downgrade(&token);
        let shared = Arc::downgrade(&self.table);
        let own_key = key.clone();
        let flight = self.tasks.spawn(async move {
            let outcome = catch_panic(load).await;
            if let Some(shared) = shared.upgrade() {
                let mut table = shared.lock();
                if table
                    .get(&own_key)
                    .is_some_and(|f| f.0.as_ptr() == Arc::as_ptr(&token))
                {
                    table.remove(&own_key);
                    if let Ok(value) = &outcome {
                        keep(value);
                    }
                }
            }
            outcome
        });
        let flight = flight.boxed().shared();
        table.insert(key, (alive, flight.clone()));
        Load::Started(flight)
    }

    /// Detaches the load of `key`: its waiters still get its outcome, but nobody else will.
    pub(crate) fn forget(&self, key: &K) {
        self.table.lock().remove(key);
    }
}
