//! `segue owner`: gives topics to a cluster.

use segue::owners::set_owner;

use crate::failure::Outcome;
use crate::output::print;
use crate::store::StoreArgs;
use crate::text::{count, printable};
use crate::values;

const EXAMPLES: &str = "\
Examples:
  segue owner s3://archive/kafka --set MkU3OEVBNTcwNTJENDM2Qg
  segue owner s3://archive/kafka --set MkU3OEVBNTcwNTJENDM2Qg --topic orders

Use it when a restore has taken topics from a cluster that should keep them. What the restored
cluster has tiered is set aside and not deleted: giving the topics to it again puts that back.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Owner {
    #[command(flatten)]
    store: StoreArgs,

    /// The cluster.id in the meta.properties of the cluster that is to write the topics
    #[arg(long, value_name = "CLUSTER_ID", allow_hyphen_values = true)]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    set: String,

    /// This topic; repeat it for more [default: those that the cluster has had]
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    topic: Vec<String>,
}

impl Owner {
    pub async fn run(self) -> Outcome {
        let bucket = self.store.open().await?;
        let cluster = self.set.trim();
        let mut report = String::new();
        for transfer in set_owner(&bucket, cluster, &self.topic).await? {
            let from = transfer.from.as_deref().unwrap_or("none");
            let mut line = format!("{}: the owner is {cluster}, and was {from}", transfer.topic);
            if transfer.set_aside > 0 {
                line += &format!("; set aside {}", count(transfer.set_aside, "segment"));
            }
            report += &(printable(line.as_bytes()) + "\n");
        }
        print(report)
    }
}
