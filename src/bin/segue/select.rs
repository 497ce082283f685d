//! The arguments that choose partitions, and the search for what they name.

use std::path::Path;
use std::sync::Arc;

use segue::format::Uuid;
use segue::log::{LocalLog, LogSource, RemoteLog, TieredLog};
use segue::storage::{Bucket, TopicIdPartition, TopicPartition};
use segue::{ErrorKind, Segue};

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::values;

/// How many partitions an error names: about two lines of them.
const SUGGESTIONS: usize = 10;

#[derive(clap::Args)]
pub struct TopicIdFlag {
    /// Which topic of that name, if it was deleted and made again; `segue ls` shows the ids
    #[arg(
        long,
        value_name = "ID",
        allow_hyphen_values = true,
        requires = "named"
    )]
    topic_id: Option<Uuid>,
}

impl TopicIdFlag {
    async fn find(&self, bucket: &Bucket, name: &TopicPartition) -> Outcome<TopicIdPartition> {
        let Some(id) = self.topic_id else {
            return find_by_name(bucket, name).await;
        };
        let ids = ids_of(bucket, name).await?;
        if ids.contains(&id) {
            return Ok(name.clone().with_id(id));
        }
        let failure = Failure::Failed(format!("{bucket} has no {name} with topic id {id}"));
        Err(if ids.is_empty() {
            with_suggestions(failure, bucket, name.topic()).await
        } else {
            failure.advise(format_args!("it has the ids {ids:?}"))
        })
    }
}

/// One partition, those of a topic, or all.
#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("named")))]
pub struct Selection {
    /// Only this partition, such as orders-0
    #[arg(value_name = "TOPIC-PARTITION", group = "named")]
    pub partition: Option<TopicPartition>,

    /// All partitions of this topic
    #[arg(long, value_name = "NAME", value_parser = values::name, group = "named")]
    pub topic: Option<String>,

    #[command(flatten)]
    id: TopicIdFlag,
}

impl Selection {
    /// Fails if something is named and not found.
    pub async fn resolve(&self, bucket: &Bucket) -> Outcome<Vec<TopicIdPartition>> {
        if let Some(name) = &self.partition {
            return Ok(vec![self.id.find(bucket, name).await?]);
        }
        let mut found = bucket.partitions(self.topic.as_deref()).await?;
        found.retain(|p| self.id.topic_id.is_none_or(|id| id == p.topic_id()));
        match &self.topic {
            Some(topic) if found.is_empty() => {
                let id = self.id.topic_id.map(|id| format!(" with id {id}"));
                let message = format!("{bucket} has no topic {topic}{}", id.unwrap_or_default());
                Err(with_suggestions(Failure::Failed(message), bucket, topic).await)
            }
            _ => Ok(found),
        }
    }

    /// For when what was resolved turns out to hold nothing.
    pub fn nothing_found(&self, bucket: &Bucket) -> Failure {
        match (&self.partition, &self.topic) {
            (Some(name), _) => Failure::no_segments(bucket, name),
            (_, Some(topic)) => Failure::no_segments(bucket, topic),
            _ => Failure::Failed(format!(
                "{bucket} has no partitions; check its name and --key-prefix"
            )),
        }
    }
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("named")))]
pub struct PartitionArgs {
    /// The partition, such as orders-0
    #[arg(value_name = "TOPIC-PARTITION", group = "named")]
    pub partition: TopicPartition,

    #[command(flatten)]
    id: TopicIdFlag,
}

impl PartitionArgs {
    pub async fn open(&self, segue: &Segue) -> Outcome<RemoteLog> {
        // The fast path. If it fails, the lookup below gives a better error.
        if self.id.topic_id.is_none() {
            match segue.log(&self.partition.to_string()).await {
                Err(error) if error.is_retryable() => return Err(error.into()),
                Err(_) => {}
                Ok(log) => return Ok(log),
            }
        }
        let partition = self.id.find(segue.bucket(), &self.partition).await?;
        Ok(segue.log_by_id(partition).await?)
    }

    /// The whole log, which is the tiered one joined to the folder `local` if there is one; and
    /// the tiered log alone.
    pub async fn open_with_local(
        &self,
        segue: &Segue,
        local: Option<&Path>,
        console: &Console,
    ) -> Outcome<(Arc<dyn LogSource>, RemoteLog)> {
        let Some(path) = local else {
            let cold = self.open(segue).await?;
            return Ok((Arc::new(cold.clone()), cold));
        };
        let hot = LocalLog::open(path).await?;
        let partition = hot.partition().clone();
        let name = &self.partition;
        let id = partition.topic_id();
        if partition.name() != name || self.id.topic_id.is_some_and(|wanted| wanted != id) {
            return Err(Failure::Usage(format!(
                "{} holds {partition} with topic id {id}; give --local the folder of the partition \
                 that you named",
                path.display()
            )));
        }
        let ids = ids_of(segue.bucket(), name).await?;
        let cold = segue.log_by_id(partition).await?;
        if !ids.is_empty() && !ids.contains(&id) && cold.segments().await?.is_empty() {
            console.warn(format_args!(
                "{} has {name} only under the topic ids {ids:?}, and the folder's is {id}; only \
                 the folder is read",
                segue.bucket()
            ));
        }
        let whole = TieredLog::new(Arc::new(hot), cold.clone())?;
        Ok((Arc::new(whole), cold))
    }
}

async fn ids_of(bucket: &Bucket, name: &TopicPartition) -> Outcome<Vec<Uuid>> {
    let found = bucket.partitions(Some(name.topic())).await?;
    let named = found.iter().filter(|partition| partition.name() == name);
    Ok(named.map(TopicIdPartition::topic_id).collect())
}

async fn find_by_name(bucket: &Bucket, name: &TopicPartition) -> Outcome<TopicIdPartition> {
    let error = match bucket.find_partition(name).await {
        Ok(partition) => return Ok(partition),
        Err(error) => error,
    };
    Err(match error.kind() {
        ErrorKind::NotFound => with_suggestions(error.into(), bucket, name.topic()).await,
        ErrorKind::InvalidInput => Failure::from(error).advise("give it to --topic-id"),
        _ => error.into(),
    })
}

/// Adds the partitions that do exist, those of the same topic first.
async fn with_suggestions(failure: Failure, bucket: &Bucket, topic: &str) -> Failure {
    let Ok(mut found) = bucket.partitions(None).await else {
        return failure;
    };
    let mut prefixes = found
        .iter()
        .filter_map(|partition| partition.topic().strip_suffix(topic));
    let failure = match prefixes.find(|prefix| !prefix.is_empty()) {
        Some(prefix) => failure.advise(format_args!(
            "if it was written with a key prefix, give --key-prefix {prefix}"
        )),
        None => failure,
    };
    found.dedup_by(|a, b| a.name() == b.name());
    found.sort_by_key(|partition| partition.topic() != topic);
    let names = found.iter().take(SUGGESTIONS).map(ToString::to_string);
    let names = names.collect::<Vec<_>>().join(", ");
    failure.advise(match found.len().saturating_sub(SUGGESTIONS) {
        0 if found.is_empty() => "it has none at all, so check its name and --key-prefix".into(),
        0 => format!("it has {names}"),
        more => format!("it has {names} and {more} more, which `segue ls` lists"),
    })
}
