//! Lists keys a page at a time. Each page has a deadline of its own, so a long listing never times
//! out while it makes progress.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{ListResult, ObjectMeta};
use tokio::time::timeout;

use super::retry::Operation;
use super::{Client, exact_path};
use crate::{Error, ErrorKind, Result};

/// A store without pagination lists its folders in one call, which reports no progress. After this
/// long the folders are derived from a listing of all keys, which does report it.
const FOLDERS_AT_ONCE: Duration = Duration::from_secs(10);

/// An object or, in a listing of folders, a folder.
#[derive(Debug, Clone)]
pub(crate) struct Listed {
    pub(crate) key: String,
    pub(crate) size: u64,
    pub(crate) modified: SystemTime,
}

impl Listed {
    pub(in crate::storage) fn folder(key: &str) -> Self {
        Self {
            key: key.strip_suffix('/').unwrap_or(key).to_owned(),
            size: 0,
            modified: SystemTime::UNIX_EPOCH,
        }
    }
}

impl From<ObjectMeta> for Listed {
    fn from(object: ObjectMeta) -> Self {
        Self {
            key: object.location.into(),
            size: object.size,
            modified: object.last_modified.into(),
        }
    }
}

/// What to list. Its keys include the client's prefix.
#[derive(Debug, Clone)]
pub(in crate::storage) struct Query {
    pub(in crate::storage) prefix: String,
    pub(in crate::storage) after: Option<String>,
    pub(in crate::storage) token: Option<String>,
    /// Whether the folders directly under the prefix are wanted, in place of the objects.
    pub(in crate::storage) folders: bool,
}

impl Query {
    pub(in crate::storage) fn options(&self) -> PaginatedListOptions {
        PaginatedListOptions {
            offset: self.after.clone().filter(|_| self.token.is_none()),
            delimiter: self.folders.then_some("/".into()),
            page_token: self.token.clone(),
            ..PaginatedListOptions::default()
        }
    }

    /// The prefix up to its last `/`.
    pub(super) fn parent(&self) -> &str {
        self.prefix
            .rsplit_once('/')
            .map_or("", |(parent, _)| parent)
    }

    pub(super) fn wants(&self, key: &str) -> bool {
        key.starts_with(&self.prefix) && self.after.as_deref().is_none_or(|after| key > after)
    }
}

/// One answer of a store.
#[derive(Debug)]
pub(in crate::storage) struct KeyPage {
    pub(in crate::storage) entries: Vec<Listed>,
    pub(in crate::storage) truncated: bool,
    pub(in crate::storage) token: Option<String>,
}

/// A store that lists in pages.
#[async_trait]
pub(in crate::storage) trait PagedStore: fmt::Debug + Send + Sync {
    async fn page(&self, query: &Query) -> object_store::Result<KeyPage>;
}

#[async_trait]
impl<S: PaginatedListStore + fmt::Debug> PagedStore for S {
    async fn page(&self, query: &Query) -> object_store::Result<KeyPage> {
        let answer = self.list_paginated(Some(&query.prefix), query.options());
        let answer = answer.await?;
        Ok(KeyPage {
            entries: entries_of(answer.result, query),
            truncated: answer.page_token.is_some(),
            token: answer.page_token,
        })
    }
}

fn entries_of(result: ListResult, query: &Query) -> Vec<Listed> {
    let folders = result.common_prefixes.iter();
    if query.folders {
        folders.map(|path| Listed::folder(path.as_ref())).collect()
    } else {
        result.objects.into_iter().map(Listed::from).collect()
    }
}

/// A listing under way. Keys come in order, relative to the client's prefix.
#[derive(Debug)]
pub(crate) struct Listing {
    client: Client,
    query: Query,
    done: bool,
}

impl Listing {
    pub(super) fn new(client: &Client, start: &str, after: Option<&str>, folders: bool) -> Self {
        let whole = |key: &str| format!("{}{key}", client.prefix());
        Self {
            client: client.clone(),
            query: Query {
                prefix: whole(start),
                after: after.map(whole),
                token: None,
                folders,
            },
            done: false,
        }
    }

    /// The next page. A store that does not list in order gives everything as one.
    pub(crate) fn next(&mut self) -> BoxFuture<'_, Result<Vec<Listed>>> {
        Box::pin(self.read_next())
    }

    async fn read_next(&mut self) -> Result<Vec<Listed>> {
        let client = self.client.clone();
        let asked = self.query.clone();
        let backend = &client.0.backend;
        let mut entries = match (&backend.folder, &backend.pages) {
            _ if self.done => Vec::new(),
            (Some(folder), _) => {
                let folder = folder.clone();
                let query = self.query.clone();
                let list = move || folder.list(&query);
                self.done = true;
                client.on_disk(Operation::List, &self.path()?, list).await?
            }
            (_, Some(pages)) if backend.ordered => self.next_page(pages).await?,
            (_, Some(pages)) => self.all_pages(pages).await?,
            _ => {
                self.done = true;
                self.without_pages().await?
            }
        };
        entries.retain(|entry| asked.wants(&entry.key));
        entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        for entry in &mut entries {
            entry.key.drain(..client.prefix().len());
        }
        Ok(entries)
    }

    /// Whether the last page has been returned.
    pub(crate) fn is_done(&self) -> bool {
        self.done
    }

    /// All that is left.
    pub(crate) async fn collect(mut self) -> Result<Vec<Listed>> {
        let mut all = Vec::new();
        while !self.done {
            all.extend(self.next().await?);
        }
        Ok(all)
    }

    fn path(&self) -> Result<Path> {
        exact_path(self.query.parent())
    }

    async fn request(&self, pages: &Arc<dyn PagedStore>, query: &Query) -> Result<KeyPage> {
        let path = self.path()?;
        let send = || pages.page(query);
        let page = self
            .client
            .request(Operation::List, &path, Duration::ZERO, send);
        page.await
    }

    async fn next_page(&mut self, pages: &Arc<dyn PagedStore>) -> Result<Vec<Listed>> {
        let page = self.request(pages, &self.query).await?;
        // Some stores truncate a page but give no token. The listing then resumes after the last
        // key.
        let last = page.entries.iter().map(|entry| &entry.key).max();
        let resume = last.map(|key| {
            if self.query.folders {
                format!("{key}/{}", char::MAX)
            } else {
                key.clone()
            }
        });
        match (page.truncated, page.token) {
            (false, _) => self.done = true,
            (true, Some(token)) if Some(&token) != self.query.token.as_ref() => {
                self.query.token = Some(token);
            }
            (true, _) if resume > self.query.after => {
                (self.query.after, self.query.token) = (resume, None);
            }
            (true, _) => return Err(self.cut()?),
        }
        Ok(page.entries)
    }

    /// For a store whose pages have no order, and which lists only whole folders from their start.
    async fn all_pages(&mut self, pages: &Arc<dyn PagedStore>) -> Result<Vec<Listed>> {
        let end = self.query.prefix.rfind('/').map_or(0, |slash| slash + 1);
        let mut query = Query {
            prefix: self.query.prefix[..end].to_owned(),
            after: None,
            ..self.query.clone()
        };
        let mut all = Vec::new();
        while !self.done {
            let page = self.request(pages, &query).await?;
            if page.truncated && (page.token.is_none() || page.token == query.token) {
                return Err(self.cut()?);
            }
            all.extend(page.entries);
            (self.done, query.token) = (!page.truncated, page.token);
        }
        Ok(all)
    }

    fn cut(&self) -> Result<Error> {
        let message = "the store cut a listing short, and gave no way to go on with it";
        let error = Error::new(ErrorKind::Unsupported, message);
        Ok(self.client.add_context(&self.path()?, error))
    }

    async fn without_pages(&self) -> Result<Vec<Listed>> {
        let client = &self.client;
        let parent = self.path()?;
        if !self.query.folders {
            return self.stream(&parent).await;
        }
        let send = || client.store().list_with_delimiter(Some(&parent));
        let mut attempts = client.0.retry.begin(2 * FOLDERS_AT_ONCE);
        while let Ok(answer) =
            timeout(FOLDERS_AT_ONCE, attempts.send(Operation::List, send())).await
        {
            match answer {
                Ok(result) => return Ok(entries_of(result, &self.query)),
                Err(error) => {
                    attempts
                        .back_off(client.add_context(&parent, error))
                        .await?
                }
            }
        }
        let objects = self.stream(&parent).await?;
        let folder_of = |object: &Listed| {
            let rest = object.key.strip_prefix(&self.query.prefix)?;
            Some(Listed::folder(
                &object.key[..self.query.prefix.len() + rest.find('/')?],
            ))
        };
        let mut folders: Vec<_> = objects.iter().filter_map(folder_of).collect();
        folders.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        folders.dedup_by(|a, b| a.key == b.key);
        Ok(folders)
    }

    /// A retry starts over, since there is no order to resume in. Only getting further than before
    /// is progress, or a listing that is always cut would never fail.
    async fn stream(&self, parent: &Path) -> Result<Vec<Listed>> {
        let client = &self.client;
        let store = self.client.store();
        let after = self.query.after.as_deref().map(exact_path).transpose()?;
        let mut attempts = client.0.retry.begin(Duration::ZERO);
        let mut furthest = 0;
        loop {
            let mut entries = match &after {
                Some(after) => store.list_with_offset(Some(parent), after),
                None => store.list(Some(parent)),
            };
            let mut found = Vec::new();
            let mut next = attempts.send(Operation::List, entries.try_next()).await;
            while let Ok(Some(entry)) = next {
                found.push(Listed::from(entry));
                if found.len() > furthest {
                    furthest = found.len();
                    attempts.progressed();
                }
                next = attempts.receive(entries.try_next()).await;
            }
            match next {
                Ok(_) => return Ok(found),
                Err(error) => attempts.back_off(client.add_context(parent, error)).await?,
            }
        }
    }
}
