//! S3 servers on loopback, and clients that can reach nothing else.
//!
//! A process cannot safely change its own environment, so a test of the AWS settings
//! runs itself again as a child: see [`Rerun`].

#[allow(dead_code, reason = "the benchmarks use the rest")]
#[path = "../../../benches/support/s3/mod.rs"]
pub mod s3;

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use segue::storage::{Bucket, StoreOptions};
use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use wiremock::{Request, Respond, ResponseTemplate};

use self::s3::{Model, Server};
pub use super::scratch::Scratch;
use super::segments::{Segment, content};
use super::{ms, secs};

/// The bucket that every server starts with.
pub const BUCKET: &str = "segue-test";
pub const REGION: &str = "us-east-1";

/// Tells a child that it is one, and where its S3 server is.
const RERUN: &str = "SEGUE_TEST_RERUN";

/// Panics unless a client for `endpoint` would stay on this machine.
pub fn assert_confined(endpoint: &str) {
    assert!(
        env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|value| value == "true"),
        "set AWS_EC2_METADATA_DISABLED=true, as running the tests through cargo does"
    );
    let port = endpoint.strip_prefix("http://127.0.0.1:");
    assert!(
        port.is_some_and(|port| port.parse::<u16>().is_ok()),
        "{endpoint} is not on loopback"
    );
}

/// Aims `options` at the server at `endpoint`. Only a [`Rerun`]'s child looks for credentials.
pub fn aimed(endpoint: &str, options: StoreOptions) -> StoreOptions {
    assert_confined(endpoint);
    let options = options.endpoint(endpoint).region(REGION);
    match Rerun::endpoint() {
        Some(_) => options,
        None => options.access_key("test", "test"),
    }
}

/// Opens the `s3://` URL `store` on the server at `endpoint`.
pub async fn open(endpoint: &str, store: &str, options: StoreOptions) -> Bucket {
    Bucket::open(store, &aimed(endpoint, options))
        .await
        .unwrap()
}

/// Opens all of [`BUCKET`].
pub async fn open_bucket(endpoint: &str, options: StoreOptions) -> Bucket {
    open(endpoint, &format!("s3://{BUCKET}"), options).await
}

/// A setting that `localstack/test` exports.
pub(super) fn exported(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run this with localstack/test"))
}

/// LocalStack's endpoint, for S3 and STS.
pub fn localstack() -> String {
    exported("SEGUE_TEST_LOCALSTACK")
}

/// What LocalStack has logged so far: a line for each request.
pub fn localstack_log() -> String {
    let log = fs::read(exported("SEGUE_TEST_LOCALSTACK_LOG")).unwrap();
    String::from_utf8_lossy(&log).into_owned()
}

/// MinIO's endpoint. Unlike the other servers, it checks signatures.
pub fn minio() -> String {
    exported("SEGUE_TEST_MINIO")
}

/// The benchmarks' model of S3, with an empty [`BUCKET`].
pub struct ModelS3 {
    server: Server,
    root: TempDir,
}

impl ModelS3 {
    /// It has no delay and no fault until it is given some.
    pub fn start() -> Self {
        let root = TempDir::new().unwrap();
        fs::create_dir(root.path().join(BUCKET)).unwrap();
        let server = Server::start(root.path(), Model::instant()).unwrap();
        Self { server, root }
    }

    /// The folder whose files are the bucket's objects.
    pub fn folder(&self) -> PathBuf {
        self.root.path().join(BUCKET)
    }

    pub async fn bucket(&self) -> Bucket {
        open_bucket(&self.endpoint(), StoreOptions::default()).await
    }
}

impl Deref for ModelS3 {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

/// A port that refuses connections. It stays bound, so that no other server can come to have it.
pub struct ClosedPort(TcpSocket);

impl ClosedPort {
    pub fn bind() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        Self(socket)
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.0.local_addr().unwrap())
    }
}

/// Answers wiremock's ranged GETs from `segment`. The headers are always those of the whole range,
/// but a body has at most `most` bytes.
pub fn ranges_of(segment: &Segment, most: u64) -> impl Respond + use<> {
    let segment = segment.clone();
    move |request: &Request| {
        let range = request.headers["range"].to_str().unwrap();
        let (first, last) = range
            .strip_prefix("bytes=")
            .unwrap()
            .split_once('-')
            .unwrap();
        let (first, last): (u64, u64) = (first.parse().unwrap(), last.parse().unwrap());
        let body = content(&segment, first..first + most.min(last + 1 - first));
        ResponseTemplate::new(206)
            .insert_header(
                "content-range",
                format!("bytes {first}-{last}/{}", segment.size()),
            )
            .set_body_bytes(body.to_vec())
    }
}

/// Waits for something that another thread or process does and gives no signal of.
pub async fn until(mut happened: impl FnMut() -> bool) {
    let watch = async {
        while !happened() {
            sleep(ms(2)).await;
        }
    };
    timeout(secs(60), watch).await.expect("it never happened");
}

/// The running test, to be run again in a child process that has no AWS credentials until it is
/// given some. Every AWS endpoint of the child, and its way to any HTTPS host, is a closed port.
pub struct Rerun {
    command: Command,
    home: TempDir,
    _nowhere: ClosedPort,
}

impl Rerun {
    /// In the child, the endpoint that its parent gave to [`new`](Self::new).
    pub fn endpoint() -> Option<String> {
        env::var(RERUN).ok()
    }

    pub fn new(endpoint: &str) -> Self {
        assert_confined(endpoint);
        let home = TempDir::new().unwrap();
        let nowhere = ClosedPort::bind();
        let mut command = Command::new(env::current_exe().unwrap());
        // The harness names each test's thread after it.
        let test = thread::current().name().unwrap().to_owned();
        command.args(["--exact", test.as_str(), "--include-ignored"]);
        for (name, _) in env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with("AWS_") || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command
            .env(RERUN, endpoint)
            .env("HOME", home.path())
            .env("AWS_CONFIG_FILE", home.path().join("config"))
            .env(
                "AWS_SHARED_CREDENTIALS_FILE",
                home.path().join("credentials"),
            )
            .env("AWS_REGION", REGION)
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", nowhere.endpoint())
            .env("AWS_ENDPOINT_URL", nowhere.endpoint())
            .env("HTTPS_PROXY", nowhere.endpoint())
            .kill_on_drop(true);
        Self {
            command,
            home,
            _nowhere: nowhere,
        }
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn keys(self, id: &str, secret: &str) -> Self {
        self.env("AWS_ACCESS_KEY_ID", id)
            .env("AWS_SECRET_ACCESS_KEY", secret)
    }

    /// The child's home folder.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// Writes the child's AWS configuration file.
    pub fn config(self, text: &str) -> Self {
        fs::write(self.home().join("config"), text).unwrap();
        self
    }

    /// Asserts that the child runs exactly one test, and that this passes.
    pub async fn run(mut self) {
        let output = self.command.output().await.unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        let passed = output.status.success() && stdout.contains(" 1 passed; 0 failed");
        assert!(
            passed,
            "{stdout}\n{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}
