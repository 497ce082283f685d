//! Exit codes, errors and help.

use super::shell::Shell;

#[test]
fn bad_usage_exits_2_and_says_what_is_allowed() {
    let shell = Shell::with_kafka("epochs-0");
    for (line, words) in [
        ("", "Usage:"),
        ("cat store", "<TOPIC-PARTITION>"),
        ("cat store epochs", "such as orders-0"),
        ("cat store ../epochs-0", "not a topic name"),
        ("cat store epochs-0 --format xml", "value, json, raw"),
        ("cat store epochs-0 --from yesterday", "RFC 3339"),
        ("cat store epochs-0 --from 5 --to 2", "below --from 5"),
        ("cat store epochs-0 --memory 1", "memory budget"),
        ("cat store epochs-0 --from -1", "use earliest, latest"),
        ("cat store epochs-0 --to -1", "invalid value '-1'"),
        ("upload logs", "STORE is missing"),
        ("upload logs --include-active", "STORE is missing"),
        ("ls ftp://bucket", "a file:// URL or a folder"),
        ("retain store epochs-0", "--older-than"),
        (
            "replicate store epochs-0 --to file:///replica",
            "local folder",
        ),
        ("start-at set soon --state state", "earliest, latest"),
        ("start-at set latest --state state --global", "--topic"),
    ] {
        let run = shell.run(line).exits(2).says(words);
        assert!(run.stdout.is_empty(), "{line}");
    }
}

#[test]
fn each_failure_exits_1_with_one_line_that_names_its_cause() {
    let shell = Shell::with_kafka("epochs-0");
    for (line, words) in [
        ("cat nowhere epochs-0", "the folder nowhere does not exist"),
        (
            "cat store epochs-7",
            "no partition epochs-7; it has epochs-0",
        ),
        ("cat store epochs-0 --from 55", "beyond the log end 54"),
        ("ls store epochs-0 --key-prefix a/", "--key-prefix"),
        ("upload absent nowhere", "absent"),
        ("upload store nowhere", "no live partitions"),
    ] {
        let run = shell.run(line).exits(1).says("error: ").says(words);
        assert_eq!(run.stderr.lines().count(), 1, "{}", run.stderr);
        assert!(run.stdout.is_empty(), "{line}");
    }
    assert!(!shell.path("nowhere").exists());
}

#[test]
fn quiet_hides_notes_and_keeps_warnings() {
    let shell = Shell::with_kafka("epochs-0");
    let run = shell
        .run("replicate store epochs-0 --to replica --quiet")
        .ok();
    let run = run.says("warning: ");
    assert_eq!(run.stderr.lines().count(), 1, "{}", run.stderr);
}

#[test]
fn help_and_the_version_go_to_stdout() {
    let shell = Shell::new();
    shell.run("--help").ok().prints("Examples:");
    shell
        .run("--version")
        .ok()
        .prints(env!("CARGO_PKG_VERSION"));
}

#[test]
fn completions_know_the_subcommands_and_their_flags() {
    let shell = Shell::new();
    for name in ["bash", "zsh", "fish", "elvish", "powershell"] {
        let script = shell.run_on("completions {}", name).ok();
        script.prints("replicate").prints("read-committed");
    }
}
