//! `segue start-at` and `segue cursor`.

use serde_json::{Value, json};

use super::shell::{Shell, log_bytes};
use crate::log::fixtures::{ONE_EPOCH, batches, files, joined};

const LIST: &str = "cursor ls --state state --store store --json";

fn reset(shell: &Shell, name: &str, to: &str) {
    let line = format!("cursor reset orders-0 --state state --store store --to {to} --cursor {{}}");
    shell.run_on(&line, name).ok();
}

#[test]
fn the_narrowest_policy_that_is_set_decides() {
    let shell = Shell::new();
    let levels = [
        ("--topic orders", "Earliest", "topic orders"),
        ("--topic orders --global", "LATEST", "global topic orders"),
        ("--namespace billing", "earliest", "namespace billing"),
        ("", "latest", "broker"),
    ];
    for (scope, word, _) in levels {
        shell
            .run(&format!("start-at set {word} --state state {scope}"))
            .ok();
    }
    let get = "start-at get --state state --namespace billing --topic orders --json";
    for (scope, word, level) in levels {
        let wanted = json!({"start_at": word.to_lowercase(), "decided_by": level});
        assert_eq!(shell.run(get).ok().json(), wanted);
        shell
            .run(&format!("start-at remove --state state {scope}"))
            .ok();
    }
    let again = shell.run("start-at remove --state state --namespace a");
    again.ok().says("no policy was set for the namespace a");
    let unset = json!({"start_at": "latest", "decided_by": null});
    assert_eq!(shell.run(get).ok().json(), unset);
}

#[test]
fn clusters_share_only_global_policies() {
    let shell = Shell::new();
    let set = "start-at set earliest --state state --topic orders --cluster east";
    let get = "start-at get --state state --topic orders --cluster west --json";
    shell.run(set).ok();
    assert_eq!(shell.run(get).ok().json()["start_at"], "latest");
    shell.run(&format!("{set} --global")).ok();
    assert_eq!(shell.run(get).ok().json()["start_at"], "earliest");
}

#[test]
fn cursors_are_listed_with_their_lag_until_they_are_removed() {
    let shell = Shell::with_orders();
    reset(&shell, "a", "earliest");
    reset(&shell, "b", "2023-11-14T22:13:45Z");
    reset(&shell, "c", "latest");
    let listed = shell.run(LIST).ok();
    assert_eq!(listed.column("cursor"), ["a", "b", "c"]);
    assert_eq!(listed.column("offset"), [0, 25, 60]);
    assert_eq!(listed.column("lag"), [60, 35, 0]);

    shell.run("retain store orders-0 --below 20").ok();
    let remove = "cursor rm orders-0 --state state --cursor b";
    shell.run(remove).ok();
    shell.run(remove).exits(1).says("has no cursor b");
    assert_eq!(shell.run(LIST).ok().column("status"), ["below-start", "ok"]);
    shell.run("retain store orders-0 --below 60").ok();
    assert_eq!(shell.run(LIST).ok().column("status")[0], "below-start");

    let blind = shell.run("cursor ls --state state --json").ok();
    assert_eq!(blind.column("status"), ["unknown"; 2]);
    assert_eq!(blind.column("lag"), [Value::Null, Value::Null]);
}

#[test]
fn a_reset_cursor_refuses_its_old_folder_and_fills_an_empty_one() {
    let shell = Shell::with_orders();
    let replicate = "replicate store orders-0 --state state --start-at earliest --to {}";
    shell.run_on(replicate, "old").ok();
    reset(&shell, "default", "45");
    shell.run_on(replicate, "old").exits(1).says("empty folder");
    shell.run_on(replicate, "new").ok();
    let wanted = joined(&batches(45..60, ONE_EPOCH));
    assert_eq!(log_bytes(&shell.path("new")), wanted);
}

#[test]
fn a_bad_name_is_bad_usage_and_creates_no_folder() {
    let shell = Shell::with_orders();
    for line in [
        "replicate store orders-0 --to replica --cursor {}",
        "replicate store orders-0 --to replica --state state --cluster {}",
        "cursor reset orders-0 --to 0 --state state --store store --cursor {}",
        "start-at set latest --state state --topic {}",
    ] {
        shell.run_on(line, "../a").exits(2).says("use a name");
        assert_eq!(files(&shell.path(""), ""), [shell.path("store")], "{line}");
    }
}
