//! `segue check`: says whether a store has all that segue needs.

use segue::storage::Bucket;

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::output::print;
use crate::store::StoreArgs;

const EXAMPLES: &str = "\
Examples:
  segue check s3://archive/kafka
  segue check gs://archive/kafka
  segue check s3://archive/kafka -o server_side_encryption=aws:kms -o sse_kms_key_id=alias/kafka

It writes about 8 MiB under segue-check/, and deletes that again.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Check {
    #[command(flatten)]
    store: StoreArgs,
}

impl Check {
    pub async fn run(self, console: &Console) -> Outcome {
        let bucket: Bucket = self.store.open().await?;
        let mut lines = String::new();
        let mut missing = Vec::new();
        for capability in bucket.check().await {
            let name = capability.name;
            let needed_for = capability.needed_for;
            lines += &match &capability.problem {
                Some(problem) => {
                    format!("FAILED  {name}: {problem}\n        needed for {needed_for}\n")
                }
                None => format!("ok      {name}\n"),
            };
            missing.extend(capability.problem.map(|_| name));
        }
        print(lines).or_else(Failure::unless_pipe_closed)?;
        if !missing.is_empty() {
            return Err(Failure::Failed(format!(
                "{bucket} fails at {}",
                missing.join(", ")
            )));
        }
        console.note(format_args!("{bucket} has all that segue needs"));
        Ok(())
    }
}
