//! The parent's side: a bucket, its server, and the children that are measured against it.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit, setrlimit};
use serde::Serialize;
use tempfile::TempDir;

use super::Result;
use super::child::{KEY_FILE, MARK, Message};
use super::log::Log;
use super::run::{Run, Runs};
use super::s3::{AUTHORITY, ChildServer, Model};

pub const BUCKET: &str = "bench";
pub const REGION: &str = "us-east-1";

/// The access key and the secret alike. The server checks no signature.
pub const CREDENTIAL: &str = "dummy";

/// A bucket in a temporary folder, and its server. Both go when it is dropped.
#[derive(Debug)]
pub struct Stage {
    pub server: ChildServer,
    root: TempDir,
    tls: bool,
}

impl Stage {
    /// Serves a bucket that holds `logs`.
    pub fn new(logs: impl IntoIterator<Item = Log>) -> Result<Self> {
        // Children inherit the limit, and a thousand readers need more than the usual 1,024.
        let mut descriptors = getrlimit(Resource::Nofile);
        descriptors.current = descriptors.maximum;
        setrlimit(Resource::Nofile, descriptors)?;

        let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        for log in logs {
            log.write(&root.path().join(BUCKET), root.path())?;
        }
        let server = ChildServer::spawn(root.path(), Model::s3())?;
        Ok(Self {
            server,
            root,
            tls: false,
        })
    }

    /// Has its clients use TLS.
    pub fn with_tls(self) -> Self {
        Self { tls: true, ..self }
    }

    /// The file that holds an object.
    pub fn file(&self, key: &str) -> PathBuf {
        self.root.path().join(BUCKET).join(key)
    }

    /// Its clients decrypt with the key in this file, if there is one.
    pub fn key_file(&self) -> PathBuf {
        self.root.path().join("key.pem")
    }

    /// A command whose only AWS settings are those that lead to the server.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"AWS_") {
                command.env_remove(name);
            }
        }
        command.envs(Some((KEY_FILE, self.key_file())).filter(|(_, file)| file.exists()));
        let mut endpoint = self.server.endpoint();
        if self.tls {
            endpoint = endpoint.replacen("http", "https", 1);
            command.env("SSL_CERT_FILE", self.root.path().join(AUTHORITY));
        }
        command.env("AWS_ENDPOINT_URL", endpoint).envs([
            ("AWS_ACCESS_KEY_ID", CREDENTIAL),
            ("AWS_SECRET_ACCESS_KEY", CREDENTIAL),
            ("AWS_REGION", REGION),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_CONFIG_FILE", "/dev/null"),
            ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
            ("NO_PROXY", "127.0.0.1"),
        ]);
        command
    }

    /// Measures `job` in a new process.
    pub fn run(&self, model: Model, job: &impl Serialize) -> Result<Run> {
        self.server.set_model(model);
        let job = serde_json::to_string(job)?;
        let mut child = self
            .command(env::current_exe()?)
            .env(MARK, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (mut input, output) = pipes.ok_or("the child has no pipes")?;
        writeln!(input, "{job}")?;
        let mut result = None;
        for line in BufReader::new(output).lines() {
            let line = line?;
            match serde_json::from_str::<Message>(&line) {
                Ok(Message::Stats) => {
                    writeln!(input, "{}", serde_json::to_string(&self.server.stats())?)?;
                }
                Ok(Message::Done(run)) => result = Some(*run),
                Err(_) => println!("{line}"),
            }
        }
        let status = child.wait()?;
        result.ok_or_else(|| format!("a measurement failed ({status}): {job:.300}").into())
    }

    /// Measures `job` once for each seed.
    pub fn runs(&self, model: &Model, seeds: u64, job: &impl Serialize) -> Result<Runs> {
        Runs::over(seeds, |seed| self.run(model.clone().with_seed(seed), job))
    }
}

/// Measures each of `cases`, each on a link of `link` MiB/s, as many at once as two cores carry with ease.
pub fn side_by_side<T: Sync>(
    link: u32,
    cases: &[T],
    measure: impl Fn(&T) -> Result<Run> + Sync,
) -> Result<Vec<Run>> {
    const EASY_MIB_PER_S: u32 = 400;
    let queue = Mutex::new(cases.iter().enumerate());
    let done = Mutex::new(BTreeMap::new());
    let next = || queue.lock().next();
    std::thread::scope(|scope| {
        for _ in 0..(EASY_MIB_PER_S / link).max(1) {
            scope.spawn(|| {
                while let Some((index, case)) = next() {
                    let run = measure(case);
                    done.lock().insert(index, run);
                }
            });
        }
    });
    done.into_inner().into_values().collect()
}
