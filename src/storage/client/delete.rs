//! Deletes objects, without mistaking a rejected request for objects that were already gone.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::{StreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

use super::Client;
use super::classify::classify;
use super::retry::Operation;
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

pub(super) async fn delete(client: &Client, paths: &[Path]) -> Result<()> {
    let Some(first) = paths.first() else {
        return Ok(());
    };
    let allowed = client.0.retry.allow(Operation::Delete);
    allowed.map_err(|error| client.add_context(first, error))?;
    if let Some(folder) = client.0.backend.folder.clone() {
        let key = first.to_string();
        let sweep = move || {
            folder.sweep_beside(&key);
            Ok(())
        };
        blocking(sweep).await?;
    }
    let paths: Vec<_> = paths
        .iter()
        .map(|p| client.stored(p).into_owned())
        .collect();
    let singly = client.0.backend.single_deletes.as_ref();
    if let Some(store) = singly.filter(|_| client.0.deletes_singly.load(Relaxed)) {
        return delete_from(client, store, first, &paths).await.map(drop);
    }
    let outcome = delete_from(client, client.store(), first, &paths).await;
    let refused = match &outcome {
        Ok(all_found) => !all_found,
        Err(error) => matches!(
            error.kind(),
            ErrorKind::Unsupported | ErrorKind::InvalidInput
        ),
    };
    match singly {
        Some(store) if refused => {
            delete_from(client, store, first, &paths).await?;
            client.0.deletes_singly.store(true, Relaxed);
            Ok(())
        }
        None if refused && outcome.is_ok() && !client.is_folder() => {
            check_gone(client, &paths).await
        }
        _ => outcome.map(drop),
    }
}

/// Returns false if the store said "not found", which may refer to a key or to the request
/// itself.
async fn delete_from(
    client: &Client,
    store: &Arc<dyn ObjectStore>,
    first: &Path,
    paths: &[Path],
) -> Result<bool> {
    let send = || async {
        let mut outcomes = store.delete_stream(stream::iter(paths.to_vec()).map(Ok).boxed());
        let mut all_found = true;
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Err(error) if classify(&error).kind() != ErrorKind::NotFound => {
                    return Err(error);
                }
                outcome => all_found &= outcome.is_ok(),
            }
        }
        Ok(all_found)
    };
    client
        .request(Operation::Delete, first, Duration::ZERO, send)
        .await
}

async fn check_gone(client: &Client, paths: &[Path]) -> Result<()> {
    for path in paths {
        let head = || client.store().head(path);
        match client
            .request(Operation::Get, path, Duration::ZERO, head)
            .await
        {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
            Ok(_) => {
                let message =
                    "the store answered a delete with \"not found\", and still has the object";
                return Err(client.add_context(path, Error::new(ErrorKind::Unsupported, message)));
            }
        }
    }
    Ok(())
}
