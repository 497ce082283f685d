//! The listener, and the state that its connections share.

use std::collections::HashMap;
use std::fmt;
use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::{SeedableRng, rngs::StdRng};
use socket2::{Domain, Socket, Type};

use super::connection::Connection;
use super::list::Listings;
use super::multipart::Uploads;
use super::pace::Link;
use super::store::Store;
use super::wire::Identity;
use super::{Faults, Model, Stats};

/// Thousands of readers may connect at once, and a dropped SYN costs one of them a second.
const BACKLOG: i32 = 4096;
/// Ample for a debug build, since buffers are on the heap.
const STACK: usize = 256 * 1024;
/// Keeps a process that is out of descriptors or threads from spinning.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A server in this process. Dropping it stops the listener and closes every connection.
pub struct Server {
    address: SocketAddr,
    shared: Arc<Shared>,
    acceptor: Option<JoinHandle<()>>,
}

impl Server {
    /// Serves the folders in `root` as buckets, on a free port of 127.0.0.1.
    pub fn start(root: &Path, model: Model) -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        socket.listen(BACKLOG)?;
        let listener = TcpListener::from(socket);
        let address = listener.local_addr()?;
        let shared = Arc::new(Shared {
            identity: Identity::generate().map_err(io::Error::other)?,
            store: Store::new(root),
            uploads: Mutex::default(),
            listings: Listings::default(),
            link: Mutex::new(Link::new()),
            dice: Mutex::new(Dice {
                rng: StdRng::seed_from_u64(model.seed),
                model,
                faults: Faults::default(),
            }),
            stats: Mutex::default(),
            sockets: Mutex::default(),
            stopping: AtomicBool::new(false),
        });
        let acceptor = thread::Builder::new().name("s3-accept".into()).spawn({
            let shared = Arc::clone(&shared);
            move || accept(&listener, &shared)
        })?;
        Ok(Self {
            address,
            shared,
            acceptor: Some(acceptor),
        })
    }

    /// The URL to give a client: `http://127.0.0.1:PORT`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// As PEM, the authority that a client must trust if it puts `https` in the endpoint.
    pub fn authority(&self) -> &str {
        &self.shared.identity.authority
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        let open_uploads = self.shared.uploads.lock().open_count();
        Stats {
            open_uploads,
            ..*self.shared.stats.lock()
        }
    }

    /// Replaces the faults.
    pub fn set_faults(&self, faults: Faults) {
        self.shared.dice.lock().faults = faults;
    }

    /// Replaces the model for later requests, and starts the generator again from its seed.
    pub fn set_model(&self, model: Model) {
        let mut dice = self.shared.dice.lock();
        dice.rng = StdRng::seed_from_u64(model.seed);
        dice.model = model;
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::SeqCst);
        // A connection is the one portable way to wake a thread in `accept`.
        if TcpStream::connect(self.address).is_ok()
            && let Some(acceptor) = self.acceptor.take()
        {
            let _ = acceptor.join();
        }
        for socket in self.shared.sockets.lock().values() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

pub(super) struct Shared {
    pub identity: Identity,
    pub store: Store,
    pub uploads: Mutex<Uploads>,
    pub listings: Listings,
    pub link: Mutex<Link>,
    dice: Mutex<Dice>,
    stats: Mutex<Stats>,
    /// The open connections, by order of arrival.
    sockets: Mutex<HashMap<u64, Arc<TcpStream>>>,
    stopping: AtomicBool,
}

/// The one generator, and all that is drawn from it.
struct Dice {
    rng: StdRng,
    model: Model,
    faults: Faults,
}

impl Shared {
    pub(super) fn model(&self) -> Model {
        self.dice.lock().model.clone()
    }

    pub(super) fn draw_first_byte(&self) -> Duration {
        let dice = &mut *self.dice.lock();
        dice.model.draw_first_byte(&mut dice.rng)
    }

    /// Draws a fault, and counts it if there is one.
    pub(super) fn inject<T>(
        &self,
        draw: impl FnOnce(&mut Faults, &mut StdRng) -> Option<T>,
    ) -> Option<T> {
        let dice = &mut *self.dice.lock();
        let fault = draw(&mut dice.faults, &mut dice.rng)?;
        self.count(|stats| stats.faults += 1);
        Some(fault)
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut Stats)) {
        change(&mut self.stats.lock());
    }
}

fn accept(listener: &TcpListener, shared: &Arc<Shared>) {
    for id in 0..u64::MAX {
        let accepted = listener.accept();
        if shared.stopping.load(Ordering::SeqCst) {
            return;
        }
        if let Err(error) = accepted.and_then(|(socket, _)| spawn(shared, socket, id)) {
            eprintln!("the S3 model cannot take a connection (see `ulimit -n -u`): {error}");
            thread::sleep(ACCEPT_PAUSE);
        }
    }
}

fn spawn(shared: &Arc<Shared>, socket: TcpStream, id: u64) -> io::Result<()> {
    let accepted = Instant::now();
    let socket = Arc::new(socket);
    shared.count(|stats| stats.connections += 1);
    shared.sockets.lock().insert(id, Arc::clone(&socket));
    let serve = {
        let shared = Arc::clone(shared);
        move || {
            // Clients hang up at any point, and faults end connections on purpose.
            let _ = Connection::serve(&shared, &socket, accepted);
            shared.sockets.lock().remove(&id);
        }
    };
    let spawned = thread::Builder::new()
        .name("s3-connection".into())
        .stack_size(STACK)
        .spawn(serve);
    if spawned.is_err() {
        shared.sockets.lock().remove(&id);
    }
    spawned.map(drop)
}
