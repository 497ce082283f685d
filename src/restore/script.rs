//! The steps that are left once the new cluster runs, as a script for Kafka's own tools.

use std::fmt::Write;

use super::topics::Topic;

/// Its name, in each directory that is restored.
pub const SCRIPT: &str = "segue-finish.sh";

const HEAD: &str = "\
#!/bin/sh
# Run this once, when the restored cluster is up and you have checked its records. It sets each
# topic's retention again, and Kafka then deletes what has expired.
#
# Kafka's tools must be in PATH. They get its arguments, such as --bootstrap-server localhost:9092.
";

const GROUPS: &str = "\
#
# To let consumer groups go on from a time, set GROUP_IDS='billing audit' and
# RESUME_AT=2026-01-31T12:00:00.000Z. Do that before their consumers start.
";

/// `None` if nothing is left to do.
pub(super) fn script(topics: &[Topic], has_groups: bool) -> Option<String> {
    let mut steps = String::new();
    if !has_groups {
        steps += "for group in ${GROUP_IDS:-}; do\n  kafka-consumer-groups.sh \"$@\" --group \"$group\" --all-topics \
                  --reset-offsets --to-datetime \"$RESUME_AT\" --execute\ndone\n";
    }
    // Names and values have been checked, and hold nothing that a shell would expand.
    for topic in topics.iter().filter(|topic| !topic.held.is_empty()) {
        let set = topic
            .held
            .iter()
            .filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?)));
        let unset = topic
            .held
            .iter()
            .filter(|(_, value)| value.is_none())
            .map(|(name, _)| name.clone());
        let _ = write!(
            steps,
            "kafka-configs.sh \"$@\" --alter --topic='{}'",
            topic.name
        );
        for (flag, list) in [
            ("add", Vec::from_iter(set)),
            ("delete", Vec::from_iter(unset)),
        ] {
            if !list.is_empty() {
                let _ = write!(steps, " --{flag}-config '{}'", list.join(","));
            }
        }
        steps.push('\n');
    }
    (!steps.is_empty()).then(|| {
        format!(
            "{HEAD}{}set -euf\n{steps}",
            if has_groups { "" } else { GROUPS }
        )
    })
}
