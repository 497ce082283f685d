//! One connection: takes requests in turn and gives each its delays and faults.
//!
//! A request is carried out as soon as it has arrived, inside its first-byte time, so the server's
//! own work adds nothing to the model. Any error ends the connection.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use socket2::SockRef;

use super::api::{Call, Operation};
use super::faults::{BodyFault, RequestFault};
use super::http::{Body, Refusal, Request, Response};
use super::pace::{Pacer, sleep_until};
use super::server::Shared;
use super::wire::Wire;

/// A trickle is never silent for long enough to look dead, yet moves only 80 bytes a second.
const TRICKLE_PAUSE: Duration = Duration::from_millis(50);
/// The bytes between two such pauses.
const TRICKLE_BYTES: usize = 4;

pub(super) struct Connection<'a> {
    shared: &'a Shared,
    socket: &'a TcpStream,
    wire: Wire<'a>,
}

impl<'a> Connection<'a> {
    /// Serves requests until either side ends the connection.
    pub(super) fn serve(
        shared: &'a Shared,
        socket: &'a TcpStream,
        accepted: Instant,
    ) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let mut connection = Self {
            shared,
            socket,
            wire: Wire::Clear(socket),
        };
        connection.check_outage()?;
        connection.wire = Wire::accept(socket, &shared.identity)?;
        let usable = accepted + shared.model().connect_time();
        let mut reader = BufReader::new(&connection.wire);
        loop {
            let request = Request::read(&mut reader)?;
            connection.exchange(&request, &mut reader, Instant::now().max(usable))?;
        }
    }

    fn exchange(
        &self,
        request: &Request,
        reader: &mut dyn Read,
        arrived: Instant,
    ) -> io::Result<()> {
        let shared = self.shared;
        let key = request.key.as_str();
        let operation = Operation::of(request);
        shared.count(|stats| operation.count(stats));
        self.check_outage()?;
        let model = shared.model();
        let first_byte = shared.draw_first_byte();

        let mut body = Incoming {
            shared,
            reader,
            pacer: Pacer::new(&shared.link, &model, arrived),
            left: request.body_len,
            received: arrived,
        };
        let call = Call {
            shared,
            request,
            discard_uploads: model.discard_uploads,
        };
        let outcome = match shared.inject(|faults, rng| faults.draw_for_request(key, rng)) {
            Some(RequestFault::Reset) => return self.reset(),
            Some(RequestFault::Throttle) => Err(Refusal::SlowDown),
            Some(RequestFault::Error) => Err(injected_error()),
            None => call.run(operation, &mut body),
        };
        body.drain()?;
        let lost = outcome.is_ok()
            && operation.can_lose_reply()
            && shared
                .inject(|faults, rng| faults.draw_lost_reply(key, rng))
                .is_some();
        let outcome = if lost { Err(injected_error()) } else { outcome };
        let response = outcome.unwrap_or_else(Response::from);

        let due = body.received + first_byte;
        sleep_until(due);
        self.check_open()?;
        (&self.wire).write_all(response.head().as_bytes())?;
        if request.method == "HEAD" {
            return Ok(());
        }
        let pacer = Pacer::new(&shared.link, &model, due);
        self.send_body(key, &response.body, operation, pacer)
    }

    fn send_body(
        &self,
        key: &str,
        body: &Body,
        operation: Operation,
        mut pacer: Pacer<'_>,
    ) -> io::Result<()> {
        let len = body.len();
        let is_object = matches!(body, Body::Object { .. });
        let is_data = is_object && operation == Operation::GetData;
        let fault = if is_object {
            self.shared
                .inject(|faults, rng| faults.draw_for_body(key, len, rng))
        } else {
            None
        };
        let sound = fault.map_or(len, |(_, after)| after);
        for (at, count) in slices(0..sound, pacer.slice) {
            pacer.pace(count, || self.send(body, at, count, is_data))?;
        }
        match fault {
            None => return Ok(()),
            Some((BodyFault::Cut, _)) => {}
            Some((BodyFault::Silent, _)) => {
                let mut socket = self.socket;
                io::copy(&mut socket, &mut io::sink())?;
            }
            Some((BodyFault::Trickle, _)) => {
                return slices(sound..len, TRICKLE_BYTES).try_for_each(|(at, count)| {
                    thread::sleep(TRICKLE_PAUSE);
                    self.send(body, at, count, is_data)
                });
            }
        }
        Err(ErrorKind::ConnectionAborted.into())
    }

    /// Writes `count` bytes of `body`, from byte `at`.
    fn send(&self, body: &Body, at: u64, count: usize, is_data: bool) -> io::Result<()> {
        self.check_open()?;
        let tally = |bytes: i64| {
            self.shared.count(|stats| {
                stats.bytes_out = stats.bytes_out.saturating_add_signed(bytes);
                if is_data {
                    stats.data_bytes = stats.data_bytes.saturating_add_signed(bytes);
                }
            });
        };
        // Counted first, so that a client never holds bytes that the statistics lack.
        tally(count as i64);
        let mut sent = 0;
        while let Some(left) = NonZeroUsize::new(count - sent) {
            match self.write(body, at + sent as u64, left) {
                Ok(written) => sent += written,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => {
                    tally(-(left.get() as i64));
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Writes between one byte and `most`.
    fn write(&self, body: &Body, at: u64, most: NonZeroUsize) -> io::Result<usize> {
        let written = match body {
            Body::Text(text) => {
                (&self.wire).write(&text.as_bytes()[at as usize..][..most.get()])?
            }
            Body::Object { file, start, .. } => self.wire.send_file(file, start + at, most)?,
        };
        if written == 0 {
            return Err(ErrorKind::WriteZero.into());
        }
        Ok(written)
    }

    /// Fails if the client has gone, which a write would show only one slice later.
    fn check_open(&self) -> io::Result<()> {
        self.check_outage()?;
        self.socket.set_nonblocking(true)?;
        let peeked = self.socket.peek(&mut [0]);
        self.socket.set_nonblocking(false)?;
        match peeked {
            Ok(0) => Err(ErrorKind::ConnectionAborted.into()),
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }

    fn check_outage(&self) -> io::Result<()> {
        match self.shared.inject(|faults, _| faults.outage.then_some(())) {
            Some(()) => self.reset(),
            None => Ok(()),
        }
    }

    /// Ends the connection with RST in place of FIN.
    fn reset(&self) -> io::Result<()> {
        SockRef::from(self.socket).set_linger(Some(Duration::ZERO))?;
        Err(ErrorKind::ConnectionReset.into())
    }
}

/// The body of a request, which arrives at the model's pace.
pub(super) struct Incoming<'a> {
    shared: &'a Shared,
    reader: &'a mut dyn Read,
    pacer: Pacer<'a>,
    left: u64,
    /// When the request's latest byte arrived.
    received: Instant,
}

impl Incoming<'_> {
    /// Hands what is left of the body to `sink`, a slice at a time.
    pub(super) fn for_each(
        &mut self,
        mut sink: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = Vec::new();
        for (_, count) in slices(0..self.left, self.pacer.slice) {
            buffer.resize(count, 0_u8);
            self.pacer
                .pace(count, || self.reader.read_exact(&mut buffer))?;
            self.left -= count as u64;
            self.received = Instant::now();
            self.shared.count(|stats| stats.bytes_in += count as u64);
            sink(&buffer)?;
        }
        Ok(())
    }

    pub(super) fn drain(&mut self) -> io::Result<()> {
        self.for_each(|_| Ok(()))
    }
}

/// Cuts `range` into pieces of at most `size`, each as its start and length.
fn slices(range: Range<u64>, size: usize) -> impl Iterator<Item = (u64, usize)> {
    let end = range.end;
    range
        .step_by(size)
        .map(move |at| (at, (end - at).min(size as u64) as usize))
}

fn injected_error() -> Refusal {
    io::Error::other("An injected fault").into()
}
