//! A server in front of another, which changes requests and answers as some real store does.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use wiremock::matchers::any;
use wiremock::{Mock, MockServer, Request, ResponseTemplate};

use super::servers::assert_confined;

/// By name, in lower case.
pub type Headers = BTreeMap<String, String>;

/// A request on its way to the server behind.
pub struct Call {
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub headers: Headers,
    body: Vec<u8>,
    behind: String,
}

#[derive(Default)]
pub struct Answer {
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
    pub delay: Duration,
}

impl Answer {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            body: body.into(),
            ..Self::default()
        }
    }

    pub fn refusal(status: u16, code: &str, message: &str) -> Self {
        Self::new(
            status,
            format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>"),
        )
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers.insert(name.to_owned(), value.to_owned());
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }
}

impl Call {
    /// Whether it has this method, and `words` in its target.
    pub fn is(&self, method: &str, words: &str) -> bool {
        self.method == method && self.target.contains(words)
    }

    pub fn forward(mut self) -> Answer {
        let mut socket = TcpStream::connect(self.behind).unwrap();
        self.headers
            .insert("content-length".into(), self.body.len().to_string());
        let lines = self
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n"));
        let head = format!(
            "{} {} HTTP/1.1\r\n{}\r\n",
            self.method,
            self.target,
            String::from_iter(lines)
        );
        socket
            .write_all(&[head.as_bytes(), &self.body].concat())
            .unwrap();

        let mut head = Vec::new();
        let mut byte = [0];
        while !head.ends_with(b"\r\n\r\n") {
            socket.read_exact(&mut byte).unwrap();
            head.extend(byte);
        }
        let mut slots = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Response::new(&mut slots);
        parsed.parse(&head).unwrap();
        let header = |h: &httparse::Header<'_>| {
            (
                h.name.to_lowercase(),
                String::from_utf8_lossy(h.value).into_owned(),
            )
        };
        let mut headers = Headers::from_iter(parsed.headers.iter().map(header));
        let length = headers
            .remove("content-length")
            .filter(|_| self.method != "HEAD");
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        socket.read_exact(&mut body).unwrap();
        Answer {
            headers,
            ..Answer::new(parsed.code.unwrap(), body)
        }
    }
}

/// Gives each request to `quirk`, which may [forward](Call::forward) it to the server at `endpoint`.
pub async fn relay(
    endpoint: &str,
    quirk: impl Fn(Call) -> Answer + Send + Sync + 'static,
) -> MockServer {
    assert_confined(endpoint);
    let behind = endpoint.trim_start_matches("http://").to_owned();
    let respond = move |request: &Request| {
        let headers = request.headers.iter();
        let answer = quirk(Call {
            method: request.method.to_string(),
            target: request.url[url::Position::BeforePath..].to_owned(),
            headers: headers
                .map(|(name, value)| (name.to_string(), value.to_str().unwrap().to_owned()))
                .collect(),
            body: request.body.clone(),
            behind: behind.clone(),
        });
        let response = ResponseTemplate::new(answer.status).set_body_bytes(answer.body);
        response
            .append_headers(answer.headers)
            .set_delay(answer.delay)
    };
    let server = MockServer::builder()
        .disable_request_recording()
        .start()
        .await;
    Mock::given(any())
        .respond_with(respond)
        .mount(&server)
        .await;
    server
}
