//! The steps that are left once the new cluster runs, as a script for Kafka's own tools.

use super::topics::Topic;

/// Its name, in each directory that is restored.
pub const SCRIPT: &str = "segue-finish.sh";

const HEAD: &str = "\
#!/bin/sh
# Run this when the restored cluster is up and you have checked its records. It sets each topic's
# retention again, and Kafka then deletes what has expired. If it fails, run it again.
#
# Kafka's tools must be in PATH. They get its arguments, such as --bootstrap-server localhost:9092.
";

const GROUPS: &str = r#"
# To let consumer groups go on from a time, set GROUP_TOPICS='billing:orders audit:orders' and
# RESUME_AT=2026-01-31T12:00:00Z. Do that before their consumers start.
for pair in ${GROUP_TOPICS:-}; do
  group=${pair%:*} topic=${pair##*:}
  case ${RESUME_AT:-} in
    ????-??-??T??:??:??Z) time=${RESUME_AT%Z}.000Z ;;
    *) echo "RESUME_AT must be a time in UTC, such as 2026-01-31T12:00:00Z" >&2 && exit 2 ;;
  esac
  moved=$(kafka-consumer-groups.sh "$@" --group "$group" --topic "$topic" --reset-offsets --to-datetime "$time" --execute)
  echo "$moved"
  # The tool exits 0 even if it has moved nothing.
  case $moved in
    *"$group "*" $topic "* | *"$group $topic "*) ;;
    *) echo "$pair was not moved: it must be GROUP:TOPIC, with no consumer running" >&2 && exit 1 ;;
  esac
done
"#;

/// `None` if nothing is left to do.
pub(super) fn script(topics: &[Topic], has_groups: bool) -> Option<String> {
    let mut steps = String::from(if has_groups { "" } else { GROUPS });
    // Names and values have been checked, and hold nothing that a shell would expand.
    for topic in topics {
        // Kafka refuses to delete a setting that is not there, as in a second run. So each is added first.
        let mut add = Vec::new();
        let mut delete = Vec::new();
        for (name, value) in &topic.held {
            let added = value.as_ref().or(topic.settings.get(name));
            add.extend(added.map(|value| format!("{name}={value}")));
            delete.extend(value.is_none().then(|| name.clone()));
        }
        for (flag, list) in [("add", add), ("delete", delete)] {
            if !list.is_empty() {
                let name = &topic.name;
                let list = list.join(",");
                steps += &format!(
                    "kafka-configs.sh \"$@\" --alter --topic='{name}' --{flag}-config '{list}'\n"
                );
            }
        }
    }
    (!steps.is_empty()).then(|| format!("{HEAD}set -euf\n{steps}"))
}
