//! Which Kafka cluster may write a topic.
//!
//! Each change of owner is a new object, `<topic>-<topic id>/owners/<generation>`, that is created only
//! if it is absent. The highest generation holds.

use serde::{Deserialize, Serialize};

use super::{Bucket, layout, sealed};
use crate::storage::TopicIdPartition;
use crate::{Error, ErrorKind, Result, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Owner {
    generation: u64,
    cluster_id: String,
}

impl Bucket {
    async fn owner(&self, partition: &TopicIdPartition) -> Result<Option<Owner>> {
        let (client, folder) = (&self.0.client, owners(partition));
        let listed = client.list(&folder, None).collect().await?;
        let generation = |key: &str| key.rsplit('/').next()?.parse::<u64>().ok();
        let Some(newest) = listed.iter().filter_map(|o| generation(&o.key)).max() else {
            return Ok(None);
        };
        let path = client.path(&format!("{folder}/{newest}"))?;
        let object = client.get(&path, limits::STATE_RECORD_BYTES).await?;
        let owner = sealed::open(&object.bytes);
        owner.map_err(|error| error.context(format_args!("the owner record {path}")))
    }

    /// Fails if another cluster owns the topic. With `claims`, one that has no owner goes to `cluster`.
    pub(crate) async fn check_owner(
        &self,
        partition: &TopicIdPartition,
        cluster: &str,
        claims: bool,
    ) -> Result<()> {
        let mut owner = self.owner(partition).await?;
        if owner.is_none() && claims {
            let first = Owner {
                generation: 1,
                cluster_id: cluster.to_owned(),
            };
            let path = self.0.client.path(&format!("{}/1", owners(partition)))?;
            self.0.client.create(&path, sealed::seal(&first)?).await?;
            owner = self.owner(partition).await?;
        }
        match owner.filter(|owner| owner.cluster_id != cluster) {
            None => Ok(()),
            Some(owner) => {
                let message = format!(
                    "the topic {} belongs to the cluster {}, and this is {cluster}; nothing was \
                     changed; give each cluster a prefix of its own",
                    partition.topic(),
                    owner.cluster_id
                );
                Err(Error::new(ErrorKind::Conflict, message))
            }
        }
    }
}

fn owners(partition: &TopicIdPartition) -> String {
    format!("{}/owners", layout::topic_folder(partition))
}
