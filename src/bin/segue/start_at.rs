//! `segue start-at`: the policies that say where a new cursor starts.

use segue::replication::{PolicyScope, StartAt, State};
use serde::Serialize;

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::output::{print, print_json};
use crate::store::{ClientFlags, StateFlags};
use crate::values;

const EXAMPLES: &str = "\
Examples:
  segue start-at set earliest --state ./state --namespace billing
  segue start-at get --state ./state --namespace billing --topic orders
  segue start-at remove --state ./state --namespace billing

The first that is set decides: the topic's policy, its global one, the namespace's, the broker's.
With none, a new cursor starts at latest. A cursor that exists is never moved.";

const SET_EXAMPLES: &str = "\
Examples:
  segue start-at set earliest --state ./state
  segue start-at set latest --state s3://archive/kafka --topic orders --global";

const GET_EXAMPLES: &str = "\
Examples:
  segue start-at get --state ./state
  segue start-at get --state ./state --namespace billing --topic orders --json";

const REMOVE_EXAMPLES: &str = "\
Examples:
  segue start-at remove --state ./state
  segue start-at remove --state ./state --topic orders --global";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Policies {
    #[command(subcommand)]
    action: PolicyAction,
}

#[derive(clap::Subcommand)]
enum PolicyAction {
    /// Set the policy of the topic, or else of the namespace, or else of the broker
    #[command(after_help = SET_EXAMPLES)]
    Set {
        /// Where new cursors start
        #[arg(value_name = "START", value_parser = values::start_at(), ignore_case = true)]
        start_at: StartAt,

        #[command(flatten)]
        level: Level,
    },
    /// Say where a new cursor would start, and which level decides that
    #[command(after_help = GET_EXAMPLES)]
    Get {
        #[command(flatten)]
        level: Level,

        /// Write a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Remove the policy of the topic, or else of the namespace, or else of the broker
    #[command(after_help = REMOVE_EXAMPLES)]
    Remove {
        #[command(flatten)]
        level: Level,
    },
}

#[derive(clap::Args)]
struct Level {
    #[command(flatten)]
    state: StateFlags,

    /// A group of topics, under any label
    #[arg(long, value_name = "NS")]
    namespace: Option<String>,

    /// One topic
    #[arg(long, value_name = "TOPIC", value_parser = values::name)]
    topic: Option<String>,

    /// The topic's policy for all clusters that share the state, not this cluster's own
    #[arg(long, requires = "topic")]
    global: bool,

    #[command(flatten)]
    client: ClientFlags,
}

#[derive(Serialize)]
struct Decision {
    start_at: StartAt,
    /// `None` if no policy is set.
    decided_by: Option<String>,
}

impl Policies {
    pub async fn run(self, console: &Console) -> Outcome {
        match self.action {
            PolicyAction::Set { start_at, level } => {
                let state = level.open(true).await?;
                let scope = level.scope();
                let set = state.set_start_policy(&scope, start_at).await;
                set.map_err(Failure::of_arguments)?;
                console.note(format_args!("the policy for the {scope} is now {start_at}"));
                Ok(())
            }
            PolicyAction::Get { level, json } => {
                let state = level.open(false).await?;
                let decision = level.decide(&state).await.map_err(Failure::of_arguments)?;
                let start_at = decision.start_at;
                match &decision.decided_by {
                    _ if json => print_json(&decision),
                    Some(scope) => print(format!("{start_at} (from the policy for the {scope})\n")),
                    None => print(format!("{start_at} (the default: no policy is set)\n")),
                }
            }
            PolicyAction::Remove { level } => {
                let state = level.open(false).await?;
                let scope = level.scope();
                let removed = state.remove_start_policy(&scope).await;
                console.note(if removed.map_err(Failure::of_arguments)? {
                    format!("removed the policy for the {scope}")
                } else {
                    format!("no policy was set for the {scope}")
                });
                Ok(())
            }
        }
    }
}

impl Level {
    async fn open(&self, create: bool) -> Outcome<State> {
        let options = self.client.options().create(create);
        self.state.open(&options).await
    }

    /// The narrowest scope that the flags name.
    fn scope(&self) -> PolicyScope {
        let namespace = self.namespace.as_ref().or(self.state.namespace());
        match (self.topic.clone(), namespace.cloned()) {
            (Some(topic), _) if self.global => PolicyScope::GlobalTopic(topic),
            (Some(topic), _) => PolicyScope::Topic(topic),
            (None, Some(namespace)) => PolicyScope::Namespace(namespace),
            (None, None) => PolicyScope::Broker,
        }
    }

    /// What applies from that scope outward.
    async fn decide(&self, state: &State) -> segue::Result<Decision> {
        let scope = self.scope();
        let namespace = self.namespace.as_deref();
        let mut policy = state.start_policy(&scope).await?;
        if policy.is_none() && self.global && self.state.namespace().is_some() {
            let options = self.client.options().create(false);
            let outside = self.state.open_cluster(&options);
            policy = outside.await?.start_policy(&scope).await?;
        }
        let (start_at, scope) = match policy {
            Some(start_at) => (start_at, Some(scope)),
            None => {
                let topic = self.topic.as_deref().filter(|_| !self.global);
                state.resolve_start(namespace, topic).await?
            }
        };
        Ok(Decision {
            start_at,
            decided_by: scope.map(|scope| scope.to_string()),
        })
    }
}
