//! A server in a process of its own, controlled over its standard input and output.
//!
//! The server prints its endpoint, then answers each line with one line of JSON: the [`Stats`]
//! after the command, or `{"error": ...}`. It ends when its input does, so it cannot outlive its
//! parent.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{self, Child, ChildStdin, ChildStdout, Stdio};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Faults, Model, Server, Stats};

/// The file in the root folder to which a server writes [`Server::authority`].
pub const AUTHORITY: &str = "authority.pem";

/// Holds the root folder in a child, and so marks it as one.
const ROOT_VARIABLE: &str = "SEGUE_S3_MODEL_ROOT";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Command {
    Stats,
    Model(Model),
    Faults(Faults),
}

impl Command {
    fn parse(line: &str) -> Result<Self, String> {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["stats"] => Ok(Self::Stats),
            ["model", name] => Model::parse(name, None).map(Self::Model),
            ["model", name, seed] => Model::parse(name, Some(seed)).map(Self::Model),
            _ => serde_json::from_str(line).map_err(|error| {
                format!("expected `stats`, `model NAME [SEED]` or a JSON command: {error}")
            }),
        }
    }
}

/// Serves `root` under the control of standard input, until that closes.
pub fn serve(root: &Path, model: Model) -> io::Result<()> {
    let server = Server::start(root, model)?;
    std::fs::write(root.join(AUTHORITY), server.authority())?;
    let mut out = io::stdout();
    writeln!(out, "{}", server.endpoint())?;
    for line in io::stdin().lines() {
        match Command::parse(&line?) {
            Ok(Command::Stats) => {}
            Ok(Command::Model(model)) => server.set_model(model),
            Ok(Command::Faults(faults)) => server.set_faults(faults),
            Err(error) => {
                writeln!(out, "{}", serde_json::json!({ "error": error }))?;
                continue;
            }
        }
        writeln!(out, "{}", serde_json::to_string(&server.stats())?)?;
    }
    Ok(())
}

/// In a process that [`ChildServer::spawn`] started, serves and exits; elsewhere, returns at once.
pub fn serve_if_child() {
    let Some(root) = env::var_os(ROOT_VARIABLE) else {
        return;
    };
    if let Err(error) = serve(Path::new(&root), Model::instant()) {
        eprintln!("the S3 model failed: {error}");
        process::exit(1);
    }
    process::exit(0);
}

/// A [`Server`] in a child process, which is killed on drop.
///
/// Its methods panic if the child has died, since no measurement means anything after that.
#[derive(Debug)]
pub struct ChildServer {
    child: Child,
    endpoint: String,
    pipes: Mutex<(ChildStdin, BufReader<ChildStdout>)>,
}

impl ChildServer {
    /// Runs this program again as a server. Its `main` must call [`serve_if_child`] first.
    pub fn spawn(root: &Path, model: Model) -> io::Result<Self> {
        if env::var_os(ROOT_VARIABLE).is_some() {
            return Err(io::Error::other("`main` must call `serve_if_child` first"));
        }
        let mut child = process::Command::new(env::current_exe()?)
            .env(ROOT_VARIABLE, root)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let pipes = child
            .stdin
            .take()
            .zip(child.stdout.take().map(BufReader::new));
        let mut server = Self {
            child,
            endpoint: String::new(),
            pipes: Mutex::new(pipes.ok_or(io::ErrorKind::BrokenPipe)?),
        };
        server.endpoint = read_line(&mut server.pipes.get_mut().1)?;
        server.try_ask(&Command::Model(model))?;
        Ok(server)
    }

    /// See [`Server::endpoint`].
    pub fn endpoint(&self) -> String {
        self.endpoint.clone()
    }

    /// See [`Server::stats`].
    pub fn stats(&self) -> Stats {
        self.ask(&Command::Stats)
    }

    /// See [`Server::set_faults`].
    pub fn set_faults(&self, faults: Faults) {
        self.ask(&Command::Faults(faults));
    }

    /// See [`Server::set_model`].
    pub fn set_model(&self, model: Model) {
        self.ask(&Command::Model(model));
    }

    fn ask(&self, command: &Command) -> Stats {
        self.try_ask(command).expect("the S3 model should answer")
    }

    fn try_ask(&self, command: &Command) -> io::Result<Stats> {
        let (input, output) = &mut *self.pipes.lock();
        writeln!(input, "{}", serde_json::to_string(command)?)?;
        let answer = read_line(output)?;
        serde_json::from_str(&answer)
            .map_err(|_| io::Error::other(format!("the S3 model answered {answer}")))
    }
}

impl Drop for ChildServer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn read_line(output: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    if output.read_line(&mut line)? == 0 {
        return Err(io::Error::other("the S3 model has exited"));
    }
    Ok(line.trim_end().to_owned())
}
