//! The arguments that several subcommands share, and the opening of what they name.

use std::time::Duration;

use segue::Segue;
use segue::prefetch::{PrefetchMode, PrefetchOptions};
use segue::replication::State;
use segue::storage::{Bucket, EncryptionKey, StoreOptions};

use crate::failure::{Failure, Outcome};
use crate::values;

#[derive(clap::Args)]
pub struct ClientFlags {
    /// How long to retry the store without progress before failing [default: 30s]
    #[arg(long, value_name = "DURATION", help_heading = "Store")]
    #[arg(value_parser = humantime::parse_duration)]
    deadline: Option<Duration>,

    /// A setting of a cloud store, such as storage_class=STANDARD_IA or ca_bundle=FILE; repeat it for more
    #[arg(
        short = 'o',
        long = "store-option",
        value_name = "NAME=VALUE",
        help_heading = "Store"
    )]
    settings: Vec<String>,
}

impl ClientFlags {
    pub fn options(&self) -> StoreOptions {
        let mut options = StoreOptions::default();
        if let Some(deadline) = self.deadline {
            options = options.deadline(deadline);
        }
        self.settings()
            .fold(options, |options, (name, value)| options.set(name, value))
    }

    /// A name alone is a flag, or else is refused when the store is opened.
    pub fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.settings
            .iter()
            .map(|setting| setting.split_once('=').unwrap_or((setting, "true")))
    }
}

#[derive(clap::Args)]
pub struct StoreFlags {
    /// Text before every segment's key, as key.prefix in Aiven's plugin; no / is added
    #[arg(long, value_name = "TEXT", help_heading = "Store")]
    pub key_prefix: Option<String>,

    /// An RSA key in PEM form, and the id that manifests know it by; repeat it for more
    #[arg(long = "key", value_name = "ID=FILE", help_heading = "Store")]
    pub keys: Vec<String>,

    #[command(flatten)]
    pub client: ClientFlags,
}

impl StoreFlags {
    /// Reads the key files. clap does not, since its error would echo a key given instead of a file
    /// name.
    pub fn keys(&self) -> Outcome<Vec<EncryptionKey>> {
        let read = |text: &String| {
            let usage = || {
                Failure::Usage("--key takes an id and a file, such as main=private.pem".to_owned())
            };
            let (id, file) = text
                .split_once('=')
                .filter(|(id, _)| !id.contains('\n'))
                .ok_or_else(usage)?;
            EncryptionKey::from_file(id, file)
                .map_err(|error| Failure::Usage(format!("--key: {error}")))
        };
        self.keys.iter().map(read).collect()
    }

    pub fn options(&self, keys: &[EncryptionKey]) -> StoreOptions {
        let prefix = self.key_prefix.clone().unwrap_or_default();
        let options = self.client.options().key_prefix(prefix);
        keys.iter().cloned().fold(options, StoreOptions::key)
    }

    pub async fn open(&self, store: &str) -> Outcome<Bucket> {
        let options = self.options(&self.keys()?);
        let bucket = Bucket::open(store, &options).await;
        bucket.map_err(Failure::of_arguments)
    }
}

#[derive(clap::Args)]
pub struct StoreArgs {
    /// An s3://, gs://, az:// or file:// URL, or a folder
    #[arg(value_name = "STORE")]
    pub store: String,

    #[command(flatten)]
    pub flags: StoreFlags,
}

impl StoreArgs {
    pub async fn open(&self) -> Outcome<Bucket> {
        self.flags.open(&self.store).await
    }
}

#[derive(clap::Args)]
pub struct MemoryFlag {
    /// The memory for downloads, read-ahead and cache together [default: 256MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Store")]
    #[arg(value_parser = values::size)]
    memory: Option<u64>,
}

impl MemoryFlag {
    pub fn stack(&self, bucket: Bucket, mode: PrefetchMode) -> Outcome<Segue> {
        let mut options = PrefetchOptions::default().mode(mode);
        if let Some(bytes) = self.memory {
            options = options.memory(bytes);
        }
        Segue::new(bucket, &options).map_err(Failure::of_arguments)
    }
}

#[derive(clap::Args)]
pub struct PrefetchFlags {
    /// How far to read ahead: across segment borders, within a segment, or not at all
    #[arg(long, value_name = "MODE", default_value_t, help_heading = "Store")]
    #[arg(value_parser = values::prefetch_mode(), ignore_case = true)]
    prefetch: PrefetchMode,

    #[command(flatten)]
    memory: MemoryFlag,
}

impl PrefetchFlags {
    pub fn stack(&self, bucket: Bucket) -> Outcome<Segue> {
        self.memory.stack(bucket, self.prefetch)
    }
}

#[derive(clap::Args)]
pub struct ClusterFlag {
    /// Whose cursors and policies; clusters that share a state share only its global policies
    #[arg(long, value_name = "NAME", default_value = "default")]
    #[arg(value_parser = values::name)]
    cluster: String,

    /// The namespace that the topics belong to, if its cursors and topic policies are kept apart
    #[arg(long, value_name = "LABEL")]
    in_namespace: Option<String>,
}

impl ClusterFlag {
    pub async fn open(&self, state: &str, options: &StoreOptions) -> segue::Result<State> {
        let state = State::open(state, options)
            .await?
            .with_cluster(&self.cluster)?;
        match &self.in_namespace {
            Some(namespace) => state.with_namespace(namespace),
            None => Ok(state),
        }
    }
}

#[derive(clap::Args)]
pub struct CursorFlag {
    /// The cursor's name; each destination of a partition needs its own in a shared state
    #[arg(long = "cursor", value_name = "NAME", default_value = "default")]
    #[arg(value_parser = values::name)]
    pub name: String,
}

#[derive(clap::Args)]
pub struct StateFlags {
    /// Where cursors and policies are kept: an s3://, gs://, az:// or file:// URL, or a folder
    #[arg(long, value_name = "STORE")]
    pub state: String,

    #[command(flatten)]
    cluster: ClusterFlag,
}

impl StateFlags {
    pub fn namespace(&self) -> Option<&String> {
        self.cluster.in_namespace.as_ref()
    }

    /// The state outside any namespace.
    pub async fn open_cluster(&self, options: &StoreOptions) -> segue::Result<State> {
        let state = State::open(&self.state, options).await?;
        state.with_cluster(&self.cluster.cluster)
    }

    pub async fn open(&self, options: &StoreOptions) -> Outcome<State> {
        let state = self.cluster.open(&self.state, options).await;
        state.map_err(Failure::of_arguments)
    }
}
