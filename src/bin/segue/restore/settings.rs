//! The lines for the new brokers' `server.properties`.

use segue::restore::Plan;

use crate::failure::{Failure, Outcome};
use crate::store::StoreArgs;

/// All that does not depend on how the brokers are installed.
pub fn lines(plan: &Plan, args: &StoreArgs, read_only: bool) -> Outcome<String> {
    let mut text = format!(
        "\nEvery broker needs remote.log.storage.manager.class.path, remote.log.metadata.manager.listener.name, \
         the store's credentials, and these settings:\n  \
         remote.log.storage.system.enable=true\n  \
         remote.log.storage.manager.class.name=segue.kafka.SegueRemoteStorageManager\n  \
         rlmm.config.remote.log.metadata.topic.num.partitions={}\n",
        plan.metadata_partitions
    );
    let mut set = |name: &str, value: &str| {
        text += &format!("  rsm.config.{}={}\n", property(name), property(value));
    };
    let store = &args.store;
    let flags = &args.flags;
    set(
        "store",
        &if store.contains("://") {
            store.clone()
        } else {
            absolute(store)?
        },
    );
    flags
        .key_prefix
        .iter()
        .for_each(|prefix| set("key.prefix", prefix));
    if read_only {
        set("read.only", "true");
    } else if let Some(backup) = &plan.backup {
        set("backup", "true");
        set(
            "backup.window",
            &humantime::format_duration(backup.window)
                .to_string()
                .replace(' ', ""),
        );
    }
    let keys = Vec::from_iter(flags.keys.iter().filter_map(|key| key.split_once('=')));
    for (id, file) in &keys {
        set(
            &format!("encryption.key.pairs.{id}.private.key.file"),
            &absolute(file)?,
        );
    }
    if let Some((id, _)) = keys.last() {
        set("encryption.key.pair.id", id);
        set("encryption.enabled", "true");
    }
    // Their values may be secrets.
    for (name, _) in flags.client.settings() {
        text += &format!(
            "It also needs rsm.config.store.{}, as given here.\n",
            property(name)
        );
    }
    Ok(text)
}

/// A broker has another working directory.
fn absolute(path: &str) -> Outcome<String> {
    let path = std::path::absolute(path).map_err(|e| Failure::io("find a path", &e))?;
    Ok(path.display().to_string())
}

/// `text` as Java's properties have it. Kafka reads them as Latin-1.
fn property(text: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii_graphic() && byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    text.encode_utf16().map(escape).collect()
}
