//! A sink that notes what it is told, and answers as a test says.

use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;
use segue::format::Position;
use segue::replication::{Receipt, SavedCursor, Shipment, Sink};
use segue::{Result, async_trait};

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Start(i64),
    /// The cursor's offset, and what to discard.
    Rewind(i64, Range<i64>),
    Checkpoint(i64),
    DeleteRecords(i64),
    Flush,
}

type Answer = Box<dyn FnMut(&Shipment) -> Result<Receipt> + Send>;

pub struct Recorder {
    answer: Mutex<Answer>,
    latency: Duration,
    events: Mutex<Vec<Event>>,
    shipments: Mutex<Vec<Shipment>>,
}

impl Recorder {
    pub fn durable() -> Self {
        Self::answering(|_| Ok(Receipt::Durable))
    }

    pub fn deferring() -> Self {
        Self::answering(|_| Ok(Receipt::Deferred))
    }

    pub fn answering(answer: impl FnMut(&Shipment) -> Result<Receipt> + Send + 'static) -> Self {
        Self {
            answer: Mutex::new(Box::new(answer)),
            latency: Duration::ZERO,
            events: Mutex::default(),
            shipments: Mutex::default(),
        }
    }

    pub fn with_latency(self, latency: Duration) -> Self {
        Self { latency, ..self }
    }

    pub fn events(&self) -> Vec<Event> {
        self.events.lock().clone()
    }

    pub fn shipments(&self) -> Vec<Shipment> {
        self.shipments.lock().clone()
    }

    /// The base offset of each batch sent, in the order that the calls began.
    pub fn bases(&self) -> Vec<i64> {
        let shipments = self.shipments.lock();
        shipments.iter().map(|sent| sent.key.base_offset).collect()
    }

    fn note(&self, event: Event) -> Result<()> {
        self.events.lock().push(event);
        Ok(())
    }
}

#[async_trait]
impl Sink for Recorder {
    async fn start(&self, cursor: &SavedCursor) -> Result<()> {
        self.note(Event::Start(cursor.position.offset))
    }

    async fn send(&self, shipment: Shipment) -> Result<Receipt> {
        self.shipments.lock().push(shipment.clone());
        if !self.latency.is_zero() {
            tokio::time::sleep(self.latency).await;
        }
        let mut answer = self.answer.lock();
        (*answer)(&shipment)
    }

    async fn rewind(&self, cursor: &SavedCursor, discard: Range<i64>) -> Result<()> {
        self.note(Event::Rewind(cursor.position.offset, discard))
    }

    async fn checkpoint(&self, position: Position) -> Result<()> {
        self.note(Event::Checkpoint(position.offset))
    }

    async fn delete_records(&self, offset: i64) -> Result<()> {
        self.note(Event::DeleteRecords(offset))
    }

    async fn flush(&self) -> Result<()> {
        self.note(Event::Flush)
    }
}
