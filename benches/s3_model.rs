//! The benchmarks' S3 server as a program, for scripts.

#[allow(dead_code)]
#[path = "support/s3/mod.rs"]
mod s3;

use std::env;
use std::path::Path;
use std::process::ExitCode;

const USAGE: &str = r#"usage: s3_model ROOT [s3|no_tail|express|instant] [SEED]

Serves the folders in ROOT as S3 buckets on loopback, prints the endpoint, and
runs until standard input closes. Each line of input is a command, answered
with the server's counts as a line of JSON:

  stats
  model NAME [SEED]
  {"model": {"first_byte_ms": 50, "seed": 7}}
  {"faults": {"throttle": 0.1, "only": ".log"}}"#;

fn main() -> ExitCode {
    s3::serve_if_child();
    let (from_cargo, args): (Vec<String>, Vec<String>) =
        env::args().skip(1).partition(|arg| arg == "--bench");
    // `cargo bench FILTER` hands its arguments to every benchmark, this one too.
    let root = args
        .first()
        .map(Path::new)
        .filter(|root| from_cargo.is_empty() || root.is_dir());
    let Some(root) = root else {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    };
    match run(root, &args[1..]) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("s3_model: {error}\n\n{USAGE}");
            ExitCode::FAILURE
        }
    }
}

fn run(root: &Path, options: &[String]) -> Result<(), String> {
    if !root.is_dir() {
        return Err(format!("{} is not a folder", root.display()));
    }
    let model = match options {
        [] => s3::Model::s3(),
        [name] => s3::Model::parse(name, None)?,
        [name, seed] => s3::Model::parse(name, Some(seed.as_str()))?,
        _ => return Err("too many arguments".to_owned()),
    };
    s3::serve(root, model).map_err(|error| error.to_string())
}
