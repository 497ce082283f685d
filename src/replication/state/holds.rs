//! Cursors as the readers that retention waits for.

use std::sync::Arc;

use futures::FutureExt;

use super::store::ObjectsStore;
use super::{DEFAULT_CLUSTER, ROOT, SavedCursor, State};
use crate::Result;
use crate::log::{Cursors, Hold};
use crate::storage::client::Client;
use crate::storage::{Bucket, TopicIdPartition};

impl From<State> for Cursors {
    fn from(state: State) -> Self {
        Self(Arc::new(move |partition| {
            holds(state.clone(), partition).boxed()
        }))
    }
}

impl Cursors {
    /// Those of every cluster and namespace whose state is in the store of `bucket`, with or without its key
    /// prefix.
    pub(crate) fn beside(bucket: &Bucket) -> Self {
        let mut clients = vec![
            bucket.client().clone(),
            bucket.client().without_key_prefix(),
        ];
        clients.dedup_by(|a, b| a.prefix() == b.prefix());
        Self(Arc::new(move |partition| {
            holds_in(clients.clone(), partition).boxed()
        }))
    }
}

async fn holds_in(clients: Vec<Client>, partition: TopicIdPartition) -> Result<Vec<Hold>> {
    let mut all = Vec::new();
    for client in clients {
        let clusters = client.list_folders(&format!("{ROOT}/clusters/")).await?;
        let state = State::new(Arc::new(ObjectsStore::new(client)));
        for folder in clusters {
            // A folder whose name no cluster can have is not segue's.
            if let Ok(state) = state.with_cluster(folder.rsplit('/').next().unwrap_or_default()) {
                all.extend(holds(state, partition.clone()).await?);
            }
        }
    }
    Ok(all)
}

async fn holds(state: State, partition: TopicIdPartition) -> Result<Vec<Hold>> {
    let hold = |cursor: SavedCursor| Hold {
        name: match &*state.scope.cluster {
            DEFAULT_CLUSTER => format!("the cursor {}", cursor.name),
            cluster => format!("the cursor {} of the cluster {cluster}", cursor.name),
        },
        offset: cursor.position.offset,
        history: cursor.history,
    };
    Ok(state
        .readers_of(&partition)
        .await?
        .into_iter()
        .map(hold)
        .collect())
}
