//! An object store in memory that records its requests, takes time and fails on command.
//!
//! It waits only on tokio's clock and draws no random numbers, so on paused time a run depends on
//! nothing but its requests and its rule.

use std::fmt;
use std::future::pending;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use chrono::{DateTime, TimeDelta, Utc};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::list::{PaginatedListOptions, PaginatedListResult, PaginatedListStore};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetRange, GetResult, GetResultPayload, ListResult,
    MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions,
    PutPayload, PutResult, Result, UploadPart,
};
use parking_lot::Mutex;
use segue::ErrorKind;
use segue::storage::{Bucket, StoreOptions};
use tokio::time::{Instant, sleep};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Get,
    Put,
    BeginUpload,
    /// Parts count from 0.
    Part(usize),
    CompleteUpload,
    AbortUpload,
    List,
    /// Of one key.
    Delete,
}

#[derive(Debug, Clone)]
pub struct Request {
    pub operation: Operation,
    /// For a listing, its prefix.
    pub key: String,
    pub range: Option<Range<u64>>,
    pub at: Instant,
    /// The bytes of the body that the client has taken so far.
    pub pulled: u64,
}

/// What happens to a request. A fault that does not apply to its operation does nothing, and nor
/// does one that lies past the end of its body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    None,
    /// A failure that a retry may fix.
    Error,
    Throttle,
    Denied,
    /// A disk has no space left.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    Full,
    /// It has space, and fails all the same.
    DiskError,
    /// The object is reported missing, and stays where it is.
    NotFound,
    /// The answer takes this much longer.
    Delay(Duration),
    NeverAnswer,
    /// The body hangs after this many bytes.
    SilentBody(u64),
    /// The body fails after this many bytes, or a listing after this many entries.
    CutBody(u64),
    /// The body ends after this many bytes, as if it were whole.
    ShortBody(u64),
    /// The body has more bytes than were asked for.
    LongBody,
    /// A bit of the body is wrong, at this position of the object.
    FlipAt(u64),
    /// A write or a delete is applied, and then reported as failed.
    LostReply,
    Panic,
}

type Rule = Arc<dyn Fn(&Request) -> Fault + Send + Sync>;

/// Clones are handles on one store. It starts with no delay and no fault.
#[derive(Clone, Default)]
pub struct TestStore {
    objects: Arc<InMemory>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    requests: Vec<Request>,
    rule: Option<Rule>,
    first_byte: Duration,
    pace: Option<(u64, Duration)>,
    /// Bytes a second. A body holds the lock while it sends a slice.
    uplink: Option<Arc<tokio::sync::Mutex<u64>>>,
    page_size: Option<usize>,
    listing_pace: Option<(usize, Duration)>,
    in_flight: usize,
    most_in_flight: usize,
    open_uploads: usize,
    /// Objects from before this are listed as two days older than they are.
    aged: Option<DateTime<Utc>>,
}

impl TestStore {
    /// Every answer starts this long after its request.
    pub fn with_first_byte(self, latency: Duration) -> Self {
        self.state.lock().first_byte = latency;
        self
    }

    /// Bodies come in pieces of `bytes`, with `pause` between them.
    pub fn with_pace(self, bytes: u64, pause: Duration) -> Self {
        self.state.lock().pace = Some((bytes, pause));
        self
    }

    /// The bodies of writes share this many bytes a second.
    pub fn with_uplink(self, rate: u64) -> Self {
        self.state.lock().uplink = Some(Arc::new(rate.into()));
        self
    }

    /// Its buckets list in order, this many keys for a request, as on S3.
    pub fn with_pages(self, keys: usize) -> Self {
        self.state.lock().page_size = Some(keys);
        self
    }

    /// A listing without pages pauses after each this many keys.
    pub fn with_listing_pace(self, keys: usize, pause: Duration) -> Self {
        self.state.lock().listing_pace = Some((keys, pause));
        self
    }

    /// A new bucket on this store, with the default options and nothing cached.
    pub fn bucket(&self) -> Bucket {
        self.bucket_with(&StoreOptions::default())
    }

    pub fn bucket_with(&self, options: &StoreOptions) -> Bucket {
        let store = Arc::new(self.clone());
        let paged = self.state.lock().page_size.is_some();
        if paged {
            Bucket::from_paginated_store(store, options).unwrap()
        } else {
            Bucket::from_store(store, options).unwrap()
        }
    }

    /// The objects themselves. What is done to them here is instant, sound and unrecorded.
    pub fn objects(&self) -> Arc<InMemory> {
        self.objects.clone()
    }

    /// Replaces the rule, which is asked once for each request, as it arrives.
    pub fn set_rule(&self, rule: impl Fn(&Request) -> Fault + Send + Sync + 'static) {
        self.state.lock().rule = Some(Arc::new(rule));
    }

    /// Replaces the rule with one that gives `fault` to the next `times` requests that match.
    pub fn inject(
        &self,
        fault: Fault,
        times: usize,
        matches: impl Fn(&Request) -> bool + Send + Sync + 'static,
    ) {
        let seen = AtomicUsize::new(0);
        self.set_rule(move |request| {
            if matches(request) && seen.fetch_add(1, SeqCst) < times {
                fault
            } else {
                Fault::None
            }
        });
    }

    /// Makes every object that it has now two days old.
    pub fn age_objects(&self) {
        self.state.lock().aged = Some(std::time::SystemTime::now().into());
    }

    fn with_age(&self, mut object: ObjectMeta) -> ObjectMeta {
        if Some(object.last_modified) <= self.state.lock().aged {
            object.last_modified -= TimeDelta::days(2);
        }
        object
    }

    /// Removes the rule.
    pub fn heal(&self) {
        self.state.lock().rule = None;
    }

    /// Every request so far, in order of arrival.
    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().requests.clone()
    }

    /// How many requests there have been of this kind.
    pub fn count(&self, operation: Operation) -> usize {
        let state = self.state.lock();
        state
            .requests
            .iter()
            .filter(|r| r.operation == operation)
            .count()
    }

    /// The GETs of the keys that end in `suffix`.
    pub fn gets(&self, suffix: &str) -> Vec<Request> {
        let mut requests = self.requests();
        requests.retain(|r| r.operation == Operation::Get && r.key.ends_with(suffix));
        requests
    }

    /// The ranges that those GETs asked for, as start and exclusive end.
    pub fn ranges(&self, suffix: &str) -> Vec<(u64, u64)> {
        let ranges = self.gets(suffix).into_iter().filter_map(|get| get.range);
        ranges.map(|range| (range.start, range.end)).collect()
    }

    /// The bytes that those GETs took.
    pub fn pulled(&self, suffix: &str) -> u64 {
        self.gets(suffix).iter().map(|get| get.pulled).sum()
    }

    /// Requests that have neither ended nor been dropped.
    pub fn in_flight(&self) -> usize {
        self.state.lock().in_flight
    }

    pub fn most_in_flight(&self) -> usize {
        self.state.lock().most_in_flight
    }

    /// Multipart uploads begun and neither completed nor aborted.
    pub fn open_uploads(&self) -> usize {
        self.state.lock().open_uploads
    }

    /// Records a request and waits until its answer is due.
    async fn call(
        &self,
        operation: Operation,
        key: &Path,
        range: Option<Range<u64>>,
    ) -> Result<Call> {
        let request = Request {
            operation,
            key: key.to_string(),
            range,
            at: Instant::now(),
            pulled: 0,
        };
        let (number, rule, first_byte) = {
            let mut state = self.state.lock();
            state.requests.push(request.clone());
            state.in_flight += 1;
            state.most_in_flight = state.most_in_flight.max(state.in_flight);
            (
                state.requests.len() - 1,
                state.rule.clone(),
                state.first_byte,
            )
        };
        let call = Call {
            state: self.state.clone(),
            number,
            fault: rule.map_or(Fault::None, |rule| rule(&request)),
        };
        pause(first_byte).await;
        let path = request.key;
        match call.fault {
            Fault::Error => return Err(failure(ErrorKind::Unavailable)),
            Fault::Full => {
                return Err(Error::Generic {
                    store: "TestStore",
                    source: std::io::Error::from(std::io::ErrorKind::StorageFull).into(),
                });
            }
            Fault::DiskError => return Err(failure(ErrorKind::Io)),
            Fault::Throttle => return Err(failure(ErrorKind::Throttled)),
            Fault::Denied => {
                return Err(Error::PermissionDenied {
                    path,
                    source: INJECTED.into(),
                });
            }
            Fault::NotFound => {
                return Err(Error::NotFound {
                    path,
                    source: INJECTED.into(),
                });
            }
            Fault::Delay(delay) => pause(delay).await,
            Fault::NeverAnswer => pending::<()>().await,
            Fault::Panic => panic!("{INJECTED}"),
            _ => {}
        }
        Ok(call)
    }
}

/// In the message of every injected error and panic.
pub const INJECTED: &str = "an injected fault";

fn failure(kind: ErrorKind) -> Error {
    Error::Generic {
        store: "TestStore",
        source: segue::Error::new(kind, INJECTED).into(),
    }
}

async fn pause(duration: Duration) {
    if !duration.is_zero() {
        sleep(duration).await;
    }
}

/// A request, in flight until this is dropped.
struct Call {
    state: Arc<Mutex<State>>,
    number: usize,
    fault: Fault,
}

impl Call {
    /// Waits until the body of a write has crossed the uplink.
    async fn receive(&self, length: usize) {
        const SLICE: usize = 16 << 10;
        let Some(uplink) = self.state.lock().uplink.clone() else {
            return;
        };
        for sent in (0..length).step_by(SLICE) {
            let rate = uplink.lock().await;
            let slice = SLICE.min(length - sent);
            sleep(Duration::from_secs_f64(slice as f64 / *rate as f64)).await;
        }
    }

    /// The answer to a write that has been applied.
    fn reply<T>(self, outcome: Result<T>) -> Result<T> {
        match self.fault {
            Fault::LostReply => Err(failure(ErrorKind::Unavailable)),
            _ => outcome,
        }
    }

    fn body(mut self, mut bytes: Bytes) -> BoxStream<'static, Result<Bytes>> {
        match self.fault {
            Fault::SilentBody(at) | Fault::CutBody(at) | Fault::ShortBody(at)
                if at < bytes.len() as u64 =>
            {
                bytes.truncate(at as usize)
            }
            Fault::LongBody => bytes = [&bytes[..], INJECTED.as_bytes()].concat().into(),
            _ => self.fault = Fault::None,
        }
        let (size, between) = self.state.lock().pace.unwrap_or((u64::MAX, Duration::ZERO));
        let start = Some((self, bytes, Duration::ZERO));
        let pieces = stream::unfold(start, move |state| async move {
            let (call, mut rest, wait) = state?;
            if rest.is_empty() {
                if matches!(call.fault, Fault::SilentBody(_)) {
                    pending::<()>().await;
                }
                let cut = matches!(call.fault, Fault::CutBody(_));
                return cut.then(|| (Err(failure(ErrorKind::Unavailable)), None));
            }
            pause(wait).await;
            let length = size.min(rest.len() as u64);
            let piece = rest.split_to(length as usize);
            call.state.lock().requests[call.number].pulled += length;
            Some((Ok(piece), Some((call, rest, between))))
        });
        pieces.fuse().boxed()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.state.lock().in_flight -= 1;
    }
}

#[async_trait]
impl ObjectStore for TestStore {
    async fn put_opts(
        &self,
        key: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        let call = self.call(Operation::Put, key, None).await?;
        call.receive(payload.content_length()).await;
        call.reply(self.objects.put_opts(key, payload, options).await)
    }

    async fn put_multipart_opts(
        &self,
        key: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        // A lost reply opens nothing, since no client could abort an upload that it never saw.
        let call = self.call(Operation::BeginUpload, key, None).await?;
        let parts = call.reply(self.objects.put_multipart_opts(key, options).await)?;
        self.state.lock().open_uploads += 1;
        Ok(Box::new(Upload {
            store: self.clone(),
            key: key.clone(),
            parts,
            sent: 0,
            stored: Arc::default(),
            open: true,
        }))
    }

    async fn get_opts(&self, key: &Path, options: GetOptions) -> Result<GetResult> {
        let range = match &options.range {
            Some(GetRange::Bounded(range)) => Some(range.clone()),
            _ => None,
        };
        let call = self.call(Operation::Get, key, range).await?;
        let mut answer = self.objects.get_opts(key, options).await?;
        if let GetResultPayload::Stream(body) = &mut answer.payload {
            // `InMemory` answers in one piece.
            let mut bytes = body.try_next().await?.unwrap_or_default();
            if let Fault::FlipAt(at) = call.fault
                && answer.range.contains(&at)
            {
                let mut damaged = bytes.to_vec();
                damaged[(at - answer.range.start) as usize] ^= 1;
                bytes = damaged.into();
            }
            *body = call.body(bytes);
        }
        Ok(answer)
    }

    fn delete_stream(
        &self,
        keys: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let deleted = keys.and_then(move |key| {
            let store = store.clone();
            async move {
                let call = store.call(Operation::Delete, &key, None).await?;
                let outcome = store.objects.delete(&key).await;
                call.reply(outcome.map(|()| key))
            }
        });
        deleted.boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let store = self.clone();
        let prefix = prefix.cloned().unwrap_or_default();
        let listing = async move {
            let call = store.call(Operation::List, &prefix, None).await?;
            let mut entries: Vec<_> = store
                .objects
                .list(Some(&prefix))
                .map_ok(|object| store.with_age(object))
                .collect()
                .await;
            if let Fault::CutBody(at) = call.fault
                && at < entries.len() as u64
            {
                entries.truncate(at as usize);
                entries.push(Err(failure(ErrorKind::Unavailable)));
            }
            let (keys, wait) = store
                .state
                .lock()
                .listing_pace
                .unwrap_or((1, Duration::ZERO));
            let paced = move |(number, entry)| async move {
                pause(if number % keys == 0 {
                    wait
                } else {
                    Duration::ZERO
                })
                .await;
                entry
            };
            Ok::<_, Error>(stream::iter(entries).enumerate().then(paced))
        };
        stream::once(listing).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let key = prefix.cloned().unwrap_or_default();
        let _call = self.call(Operation::List, &key, None).await?;
        let all = self.objects.list(prefix).count().await;
        let (keys, wait) = self
            .state
            .lock()
            .listing_pace
            .unwrap_or((1, Duration::ZERO));
        pause(wait * (all / keys) as u32).await;
        self.objects.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let call = self.call(Operation::Put, to, None).await?;
        call.reply(self.objects.copy_opts(from, to, options).await)
    }
}

#[async_trait]
impl PaginatedListStore for TestStore {
    async fn list_paginated(
        &self,
        prefix: Option<&str>,
        options: PaginatedListOptions,
    ) -> Result<PaginatedListResult> {
        let prefix = prefix.unwrap_or_default();
        let parent = Path::parse(prefix.rsplit_once('/').map_or("", |(parent, _)| parent))?;
        let _call = self.call(Operation::List, &parent, None).await?;
        let after = options.page_token.or(options.offset).unwrap_or_default();
        let wanted = |path: &Path| path.as_ref().starts_with(prefix) && *path.as_ref() > *after;
        let mut result = self.objects.list_with_delimiter(Some(&parent)).await?;
        result.common_prefixes.retain(wanted);
        if options.delimiter.is_none() {
            result.objects = self
                .objects
                .list(Some(&parent))
                .map_ok(|object| self.with_age(object))
                .try_collect()
                .await?;
            result.common_prefixes.clear();
        }
        result
            .objects
            .retain(|object| options.delimiter.is_none() && wanted(&object.location));
        let size = self.state.lock().page_size.unwrap_or(usize::MAX);
        let more = result.objects.len() + result.common_prefixes.len() > size;
        result.objects.truncate(size);
        result.common_prefixes.truncate(size);
        let last = result.objects.last().map(|object| &object.location);
        let last = last.or(result.common_prefixes.last()).filter(|_| more);
        let page_token = last.map(Path::to_string);
        Ok(PaginatedListResult { result, page_token })
    }
}

impl fmt::Display for TestStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TestStore")
    }
}

impl fmt::Debug for TestStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// As on S3, it stays open when it is dropped.
#[derive(Debug)]
struct Upload {
    store: TestStore,
    key: Path,
    parts: Box<dyn MultipartUpload>,
    sent: usize,
    stored: Arc<AtomicUsize>,
    open: bool,
}

impl Upload {
    fn close(&mut self) {
        if std::mem::take(&mut self.open) {
            self.store.state.lock().open_uploads -= 1;
        }
    }
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, payload: PutPayload) -> UploadPart {
        let store = self.store.clone();
        let key = self.key.clone();
        let stored = self.stored.clone();
        let length = payload.content_length();
        let operation = Operation::Part(self.sent);
        let part = self.parts.put_part(payload);
        self.sent += 1;
        let sending = async move {
            let call = store.call(operation, &key, None).await?;
            call.receive(length).await;
            stored.fetch_add(1, SeqCst);
            call.reply(part.await)
        };
        sending.boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let call = self
            .store
            .call(Operation::CompleteUpload, &self.key, None)
            .await?;
        assert!(self.open, "{} was completed after it had ended", self.key);
        assert_eq!(
            self.stored.load(SeqCst),
            self.sent,
            "{} lacks a part",
            self.key
        );
        self.close();
        call.reply(self.parts.complete().await)
    }

    async fn abort(&mut self) -> Result<()> {
        let call = self
            .store
            .call(Operation::AbortUpload, &self.key, None)
            .await?;
        self.close();
        call.reply(Ok(()))
    }
}
