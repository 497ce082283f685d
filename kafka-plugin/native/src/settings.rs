//! The broker's `rsm.config.*` settings. Every refusal names the setting as the operator wrote it.

use std::sync::Arc;
use std::time::Duration;

use segue::blocking::BlockingStorage;
use segue::log::ListedSuccessors;
use segue::plugin::Plugin;
use segue::prefetch::{PrefetchMode, PrefetchOptions};
use segue::storage::{Bucket, StoreOptions};
use segue::{Result, Segue};

use crate::aiven::{self, Meaning};
use crate::logs;
use crate::transforms::Transforms;
use crate::values::{duration, flag, full, invalid, size};

const KNOWN: &str = "store, key.prefix, memory, prefetch, read.deadline, read.only, upload.rate, \
                     backup, backup.window, s3.endpoint, s3.region, store.*, native.dir, jmx.max.topics, chunk.size, \
                     compression.*, encryption.* and custom.metadata.fields.include";

const BACKUP_WINDOW: Duration = Duration::from_secs(24 * 3600);

/// `None` leaves segue's default.
#[derive(Default, PartialEq)]
#[cfg_attr(test, derive(Debug))]
pub(crate) struct Settings {
    store: String,
    key_prefix: String,
    memory: Option<u64>,
    prefetch: PrefetchMode,
    deadline: Option<Duration>,
    read_only: bool,
    upload_rate: Option<u64>,
    backup: bool,
    backup_window: Option<Duration>,
    endpoint: Option<String>,
    region: Option<String>,
    /// Those under `store.`, which may be secrets.
    passed_on: Vec<(String, String)>,
    /// Certificates in PEM form.
    trusted: Option<String>,
    transforms: Transforms,
    /// The names that mean something only to Aiven's plugin.
    ignored: Vec<String>,
}

impl Settings {
    pub(crate) fn parse(pairs: &[(String, String)]) -> Result<Self> {
        let mut settings = Self::default();
        // Aiven's plugin trims `key.prefix`, and segue never has.
        let is_aivens = pairs
            .iter()
            .any(|(name, _)| name == "storage.backend.class");
        for (name, value) in pairs {
            let value = if is_aivens { value.trim() } else { value };
            settings
                .set(name, value)
                .map_err(|error| error.context(full(name)))?;
        }
        if settings.store.is_empty() {
            let problem = "must be set to an s3://, gs://, az:// or file:// URL, or a folder";
            return Err(invalid(problem).context(full("store")));
        }
        let is_cloud = settings.store.contains("://") && !settings.store.starts_with("file:");
        let trusted = settings.trusted.take().filter(|_| is_cloud);
        let trusted = trusted.map(|pem| ("extra_certificates".to_owned(), pem));
        settings.passed_on.extend(trusted);
        Ok(settings)
    }

    fn set(&mut self, name: &str, verbatim: &str) -> Result<()> {
        let value = verbatim.trim();
        match name {
            "store" if self.store.is_empty() || self.store == value => {
                self.store = value.to_owned()
            }
            "store" => return Err(invalid("another setting names a different store")),
            "key.prefix" => self.key_prefix = verbatim.to_owned(),
            "memory" => self.memory = Some(size(value)?),
            "prefetch" => self.prefetch = value.parse()?,
            "read.deadline" => self.deadline = Some(duration(value)?),
            "read.only" => self.read_only = flag(value)?,
            "upload.rate" => self.upload_rate = Some(size(value.trim_end_matches("/s"))?),
            "backup" => self.backup = flag(value)?,
            "backup.window" => self.backup_window = Some(duration(value)?),
            "s3.endpoint" => self.endpoint = Some(value.to_owned()),
            "s3.region" => self.region = Some(value.to_owned()),
            // The Java half reads these.
            "native.dir" | "jmx.max.topics" => {}
            // The Java half adds this to Aiven's settings.
            "jvm.trust.store" => self.trusted = Some(value.to_owned()),
            // Kafka adds these.
            "broker.id" | "node.id" | "cluster.id" => {}
            _ if let Some(name) = name.strip_prefix("store.") => {
                self.passed_on.push((name.to_owned(), value.to_owned()));
            }
            _ if self.transforms.set(name, value)? => {}
            _ => match aiven::translate(name, value)? {
                Some(Meaning::Is(ours, value)) => self.set(ours, &value)?,
                Some(Meaning::Default) => {}
                Some(Meaning::Ignored) => self.ignored.push(full(name)),
                // The value is not shown, since it may be a secret meant for another plugin.
                None => return Err(invalid(format!("no such setting; segue has {KNOWN}"))),
            },
        }
        Ok(())
    }

    /// Starts the stack. It makes no request to S3, so that a broker can start during an outage.
    pub(crate) fn open(&self) -> Result<BlockingStorage> {
        let options = self.transforms.apply(self.store_options())?;
        let storage = BlockingStorage::build(async {
            let bucket = Bucket::open(&self.store, &options).await;
            let bucket = bucket.map_err(|error| error.context(self.store_settings()))?;
            let successors = Arc::new(ListedSuccessors::new(bucket.clone()));
            let mut options = PrefetchOptions::default()
                .mode(self.prefetch)
                .successors(successors);
            if let Some(bytes) = self.memory {
                options = options.memory(bytes);
            }
            Segue::new(bucket, &options).map_err(|error| error.context(full("memory")))
        })?;
        let version = env!("CARGO_PKG_VERSION");
        let bucket = storage.segue().bucket();
        tracing::info!(target: logs::TARGET, "segue {version} tiers to {bucket} with prefetch {}; segments are {}", self.prefetch, self.transforms.summary());
        if self.read_only {
            tracing::warn!(target: logs::TARGET, "{} is set: every copy and delete will be refused", full("read.only"));
        }
        if !self.ignored.is_empty() {
            tracing::info!(target: logs::TARGET, "ignoring what only Aiven's plugin uses: {}", self.ignored.join(", "));
        }
        Ok(storage)
    }

    pub(crate) async fn start(&self, segue: Segue) -> Result<Plugin> {
        if !self.backup || self.read_only {
            if self.backup_window.is_some() && !self.read_only {
                tracing::warn!(target: logs::TARGET, "there is no backup: {} needs {}=true", full("backup.window"), full("backup"));
            }
            return Ok(Plugin::start(segue).await);
        }
        let window = self.backup_window.unwrap_or(BACKUP_WINDOW);
        let started = Plugin::start_with_backup(segue, window).await;
        let plugin = started.map_err(|error| error.context(full("backup.window")))?;
        tracing::info!(target: logs::TARGET, "the cluster is backed up, with a window of {}", humantime::format_duration(window));
        Ok(plugin)
    }

    fn store_options(&self) -> StoreOptions {
        let mut options = StoreOptions::default()
            .create(true)
            .read_only(self.read_only)
            .key_prefix(&self.key_prefix);
        if let Some(deadline) = self.deadline {
            options = options.deadline(deadline);
        }
        if let Some(rate) = self.upload_rate {
            options = options.upload_rate(rate);
        }
        if let Some(endpoint) = &self.endpoint {
            options = options.endpoint(endpoint);
        }
        if let Some(region) = &self.region {
            options = options.region(region);
        }
        let passed_on = self.passed_on.iter();
        passed_on.fold(options, |options, (name, value)| options.set(name, value))
    }

    /// The settings that opening the store can fail on. segue's message says which one it was.
    fn store_settings(&self) -> String {
        let endpoint = self.endpoint.as_ref().map(|_| "s3.endpoint");
        let region = self.region.as_ref().map(|_| "s3.region");
        let transforms = self
            .transforms
            .changes_uploads()
            .then_some("chunk.size or rsm.config.encryption.*");
        let prefix = (!self.key_prefix.is_empty()).then_some("key.prefix");
        let others = self.passed_on.first().map(|_| "store.*");
        let names = [Some("store"), prefix, endpoint, region, others, transforms]
            .into_iter()
            .flatten();
        names.map(full).collect::<Vec<_>>().join(" or ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::values::PREFIX;

    fn parse(pairs: &[(&str, &str)]) -> Result<Settings> {
        let pairs = pairs
            .iter()
            .map(|&(name, value)| (name.to_owned(), value.to_owned()));
        Settings::parse(&pairs.collect::<Vec<_>>())
    }

    #[test]
    fn every_setting_is_read() {
        let settings = parse(&[
            ("store", "s3://bucket/path "),
            ("key.prefix", "east-"),
            ("memory", "64MiB"),
            ("prefetch", "Within"),
            ("read.deadline", "1500ms"),
            ("read.only", "True"),
            ("upload.rate", "2 MB/s"),
            ("s3.endpoint", "http://127.0.0.1:9000"),
            ("s3.region", "eu-north-1"),
            ("native.dir", "native"),
            ("broker.id", "1"),
        ]);
        let expected = Settings {
            store: "s3://bucket/path".to_owned(),
            key_prefix: "east-".to_owned(),
            memory: Some(64 << 20),
            prefetch: PrefetchMode::Within,
            deadline: Some(Duration::from_millis(1500)),
            read_only: true,
            upload_rate: Some(2_000_000),
            endpoint: Some("http://127.0.0.1:9000".to_owned()),
            region: Some("eu-north-1".to_owned()),
            ..Settings::default()
        };
        assert_eq!(settings.unwrap(), expected);
    }

    #[test]
    fn aivens_names_mean_what_segues_do() {
        let theirs = parse(&[
            (
                "storage.backend.class",
                "io.aiven.kafka.tieredstorage.storage.s3.S3Storage",
            ),
            ("storage.s3.bucket.name", "b"),
            ("storage.s3.region", "eu-north-1"),
            ("storage.s3.path.style.access.enabled", "TRUE"),
            ("storage.s3.multipart.upload.part.size", "26214400"),
            ("upload.rate.limit.bytes.per.second", "1048576"),
            ("chunk.size", "4194304"),
            ("fetch.chunk.cache.size", "-1"),
            ("key.prefix", "east/ "),
        ]);
        let ours = parse(&[
            ("store", "s3://b"),
            ("s3.region", "eu-north-1"),
            ("store.addressing.style", "path"),
            ("store.part.size", "25MiB"),
            ("upload.rate", "1MiB"),
            ("chunk.size", "4MiB"),
            ("key.prefix", "east/"),
        ]);
        let ignored = vec![full("fetch.chunk.cache.size")];
        assert_eq!(
            theirs.unwrap(),
            Settings {
                ignored,
                ..ours.unwrap()
            }
        );
    }

    #[test]
    fn the_store_is_required() {
        let error = parse(&[("broker.id", "1")]).unwrap_err().to_string();
        assert!(
            error.starts_with("rsm.config.store: must be set"),
            "{error}"
        );
    }

    #[test]
    fn a_bad_value_is_refused_by_name() {
        for (name, value) in [
            ("memory", "lots"),
            ("memory", "-1"),
            ("prefetch", "sideways"),
            ("read.deadline", "30"),
            ("read.deadline", "0s"),
            ("read.only", "yes"),
            ("upload.rate", ""),
            ("segment.format", "iceberg"),
            ("storage.backend.class", "com.example.TapeStorage"),
            ("storage.s3.bucket.name", "another"),
            ("storage.proxy.host", "proxy"),
            ("encryption.enabled", "yes please"),
            ("encryption.key.pairs.a.secret.key.file", "a.pem"),
            ("custom.metadata.fields.include", "REMOTE_SIZE, COLOUR"),
        ] {
            let error = parse(&[("store", "folder"), (name, value)])
                .unwrap_err()
                .to_string();
            assert!(error.starts_with(&format!("{PREFIX}{name}: ")), "{error}");
        }
    }

    #[test]
    fn a_prefix_that_no_key_can_have_fails_the_start() {
        let store = std::env::temp_dir().display().to_string();
        for prefix in ["/east", "a//b", "../"] {
            let settings = parse(&[("store", &store), ("key.prefix", prefix)]).unwrap();
            let error = settings.open().unwrap_err().to_string();
            assert!(error.contains("rsm.config.key.prefix: "), "{error}");
        }
    }

    #[test]
    fn an_unknown_setting_is_refused_with_the_known_ones_and_without_its_value() {
        let error = parse(&[("aws.secret", "hunter2")]).unwrap_err().to_string();
        assert!(error.starts_with("rsm.config.aws.secret: "), "{error}");
        assert!(
            error.contains(KNOWN) && !error.contains("hunter2"),
            "{error}"
        );
    }
}
